"""A model's config and tensors in mlx-lm's terms. What it would compute in another way is refused."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hwqat.errors import UserError
from hwqat.targets.mlx.families import ASSUMED, FAMILIES, IN_WRAPPERS, WRAPPERS
from hwqat.targets.older_readers import model_config

OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


class Architecture:
    def __init__(self, config: Any) -> None:
        self._outer, self._is_wrapper = config, config.model_type in WRAPPERS
        self.config = config.get_text_config() if self._is_wrapper else config
        families, kind = WRAPPERS.get(config.model_type, FAMILIES), self.config.model_type
        if kind not in families:
            found = f"{config.model_type} around {kind}" if self._is_wrapper else kind
            kinds = ", ".join([*FAMILIES, *WRAPPERS])
            raise UserError(f"hwqat writes MLX's format for the model types {kinds}, not {found}.")
        self.family = families[kind]
        self.reads_floats = self.family.reads_floats and not self._is_wrapper
        self._ropes = getattr(self.config, "rope_parameters", None) or {"rope_type": "default"}
        self._rope = self._ropes.get("full_attention", self._ropes)
        self._check_settings()
        self._check_rope()

    def layers(self, key: str) -> list[str]:
        """Return mlx-lm's layers for one of ours. It keeps the gate and up matrices of experts apart."""
        owner, _, attribute = key.rpartition(".")
        layers = [owner]
        if owner.endswith(".experts"):
            kinds = attribute.partition("_proj")[0].split("_")
            layers = [f"{owner.removesuffix('experts')}switch_mlp.{kind}_proj" for kind in kinds]
        elif ".shared_mlp." in key and not self.config.num_local_experts:  # Granite's is then the only MLP
            kinds = ["gate", "up"] if owner.endswith("input_linear") else ["down"]
            layers = [f"{owner.partition('shared_mlp')[0]}mlp.{kind}_proj" for kind in kinds]
        for pattern, theirs in {**self.family.renames, **(IN_WRAPPERS if self._is_wrapper else {})}.items():
            layers = [re.sub(pattern, theirs, layer) for layer in layers]
        return layers

    def attribute(self, key: str) -> str:
        """Return mlx-lm's name for a float tensor within those layers."""
        owner, _, attribute = key.rpartition(".")
        if not owner.endswith(".experts"):
            return attribute
        return "bias" if attribute.endswith("_bias") else "weight"

    def split(self, key: str, tensor: Tensor) -> Sequence[Tensor]:
        """Split a tensor into a piece for each of mlx-lm's layers."""
        if (count := len(self.layers(key))) == 1:
            return [tensor]
        if self.family.alternates:
            return [tensor[:, first::count] for first in range(count)]
        return tensor.chunk(count, -2)

    def join(self, pieces: list[Tensor]) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        return torch.stack(pieces, 2).flatten(1, 2) if self.family.alternates else torch.cat(pieces, -2)

    def entries(self) -> dict[str, Any]:
        """Return what mlx-lm looks for in `config.json`, and transformers may leave out or rename."""
        if not self._is_wrapper:
            return self._text_entries()
        stated = json.loads(self.config.to_json_string(use_diff=False)) | self._text_entries()
        text_config = model_config(stated, type(self.config), None)
        return {"vocab_size": self.config.vocab_size, "text_config": text_config}

    def _text_entries(self) -> dict[str, Any]:
        config = self.config
        entries = {"tie_word_embeddings": self._outer.tie_word_embeddings}
        match config.model_type:
            case "qwen2_moe" | "qwen3_moe" | "qwen3_vl_moe_text" | "olmoe":
                entries["num_experts"] = config.num_experts
                entries["norm_topk_prob"] = getattr(config, "norm_topk_prob", True)
            case "gemma3_text":
                entries["sliding_window_pattern"] = self._period()
            case "gemma4_text":
                full = config.per_layer_config[config.layer_types.index("full_attention")]
                entries["global_head_dim"] = full.head_dim
                entries["num_global_key_value_heads"] = full.num_key_value_heads
            case "qwen3_5_text" | "qwen3_5_moe_text":
                entries["full_attention_interval"] = self._period()
            case "granitemoehybrid":
                entries["layer_types"] = [OLD_LAYER_TYPES[kind] for kind in config.layer_types]
                entries["position_embedding_type"] = config.position_embedding_type or "nope"
                if not config.num_local_experts:
                    entries["intermediate_size"] = config.shared_intermediate_size
            case "gpt_oss" if len(set(config.layer_types)) == 1:
                self._refuse("layer_types", config.layer_types)
            case "lfm2":
                entries["block_dim"] = config.hidden_size
            case "phi3" if self._rope["rope_type"] == "longrope":
                entries["rope_parameters"] = self._rope | {"type": "longrope"}
        if config.model_type in ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3", "qwen3_moe"):
            entries["head_dim"] = getattr(config, "head_dim", None) or self._usual_head
        return entries

    def notes(self) -> list[str]:
        config, notes = self.config, []
        window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        is_lost = slides and "sliding_window" not in self.family.reads
        if is_lost and window and window < config.max_position_embeddings:
            notes.append(f"mlx-lm has no sliding window for this family, so it differs past {window} tokens.")
        if self._rope["rope_type"] == "longrope":
            notes.append("mlx-lm takes longrope's long factors at any length, so it differs in short texts.")
        if not self._rope.get("truncate", True):
            notes.append(
                "mlx-lm rounds the ends of YaRN's ramp to whole channels, which truncate=False does not."
            )
        if self._is_wrapper:
            notes += ["mlx-lm runs only the language model. The towers are in the folder, and it skips them."]
        return notes

    @property
    def _usual_head(self) -> int:
        return int(self.config.hidden_size // self.config.num_attention_heads)

    def _period(self) -> int:
        """Return the period of full attention, and refuse other patterns. mlx-lm needs one such layer."""
        kinds = self.config.layer_types
        full = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
        if not full or full != list(range(full[0], len(kinds) + 1, full[0])):
            self._refuse("layer_types", kinds)
        return full[0]

    def _check_settings(self) -> None:
        assumed = ASSUMED | {"head_dim": (None, self._usual_head)} | dict(self.family.assumes)
        for name, values in assumed.items():
            config = self._outer if name == "tie_word_embeddings" else self.config
            if name not in self.family.reads and getattr(config, name, values[0]) not in values:
                self._refuse(name, getattr(config, name))
        if self.config.model_type == "gemma2":
            for name in "attn_logit_softcapping", "final_logit_softcapping":
                if getattr(self.config, name) is None:
                    self._refuse(name, None)
        self.entries()

    def _check_rope(self) -> None:
        rope, local = self._rope, self._ropes.get("sliding_attention") or {}
        assumed = {"rope_type": self.family.ropes, "attention_factor": (None,), "truncate": (True,)}
        for name, values in (assumed | {"partial_rotary_factor": (1.0,)}).items():
            if name not in self.family.reads and rope.get(name, values[0]) not in values:
                self._refuse(name, rope[name])
        if local.get("rope_type", "default") != "default":
            self._refuse("the sliding layers' rope_type", local["rope_type"])

    def _refuse(self, name: str, value: object) -> NoReturn:
        raise UserError(
            f"mlx-lm's {self.config.model_type} does not take {name}={value}, which this model has, "
            "so it would compute another model. Choose another target and scheme."
        )
