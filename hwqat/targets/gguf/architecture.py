"""A language model in llama.cpp's terms: its settings, and the tensors of its file.

This class is the plain decoder, and each of `families` says where it differs. Nothing here imports the `gguf`
package, since a model may take llama.cpp's grids without it.
"""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hwqat.errors import UserError
from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.parts import Part, split

Settings = dict[str, Any]
"""Values by their keys in the file, less the architecture's name. Ints and floats keep their type."""
Names = Mapping[str, str | tuple[str, ...]]
"""llama.cpp's name for a module or for one tensor. Several share out its rows."""
Required = Mapping[str, tuple[object, ...]]

GATE_AND_UP = "ffn_gate_exps.weight", "ffn_up_exps.weight"
NAMES: Names = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": GATE_AND_UP,
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
ONLY_FP32 = "ffn_gate_inp", "ssm_conv1d", "shortconv.conv", "position_embd"
SIGMOID = 2  # among llama.cpp's gating functions


class Architecture:
    name: str
    names: ClassVar[Names] = {}
    """Names that add to or replace the plain decoder's, from within a block or the language model."""
    requires: ClassVar[Required] = {"attention_bias": (False,)}
    """The values that llama.cpp takes for granted, where the config has the setting."""
    activations: ClassVar[tuple[str, ...]] = ("silu",)
    ropes: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    """The kinds of rotary embedding that llama.cpp has for it. Empty if it has none."""
    rope_reads: ClassVar[tuple[str, ...]] = ()
    """The further rotary settings that may have any value."""
    is_tied: ClassVar[bool] = False
    """Whether the head must be the embedding."""
    norm_epsilon: ClassVar[str] = "rms_norm_eps"  # its name in the config
    window_ends_context: ClassVar[bool] = True
    """False if llama.cpp applies the config's sliding window, or transformers ignores it too."""

    def __init__(self, spec: ModelSpec) -> None:
        self.structure, self.wrapper, self.config = spec.structure, spec.config, spec.config.get_text_config()
        self._length = spec.context_length
        self.depth = len(self.structure.blocks)
        self._root = f"{self.structure.embedding.rpartition('.')[0]}."

    @property
    def keys(self) -> list[str]:
        """The keys of the language model's tensors. All others belong to towers and their projectors."""
        own = self._root, f"{self.structure.head}."
        return [key for key in self.structure.keys if key.startswith(own)]

    @property
    def head_size(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def rope(self) -> Mapping[str, Any]:
        rope: dict[str, Any] = self.config.rope_parameters
        return rope.get("full_attention") or rope

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * (self.rope.get("partial_rotary_factor") or 1))

    @property
    def window(self) -> int | None:
        """A sliding window that llama.cpp does not apply, and at which the context therefore ends."""
        window = getattr(self.config, "sliding_window", None) if self.window_ends_context else None
        return window if window and window < (self._length or 0) else None

    @property
    def is_exact(self) -> bool:
        """False if llama.cpp computes something, such as the rotary embeddings, a little differently."""
        return self.rope.get("truncate") is not False if self.ropes else True

    def check(self) -> None:
        """Refuse what llama.cpp would compute in another way."""
        self.require({"hidden_act": self.activations, **self.requires})
        if self.is_tied and f"{self.structure.head}.weight" not in self.structure.ties:
            self.refuse("tie_word_embeddings=False")
        if self.ropes:
            self._check_rope()

    def notes(self) -> list[str]:
        if not (window := self.window):
            return []
        return [f"llama.cpp has no sliding window for this family, so the context ends at {window} tokens."]

    def scheme_notes(self, quantized: Collection[str]) -> list[str]:
        """Return the further notes on a model in which the weights of those keys are quantized."""
        return []

    def settings(self) -> Settings:
        config = self.config
        return {
            "block_count": self.depth,
            "context_length": self.window or self._length,
            "embedding_length": config.hidden_size,
            "feed_forward_length": self.feed_forward_lengths(),
            "vocab_size": config.vocab_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": self.key_value_heads(),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(getattr(config, self.norm_epsilon)),
        } | (self._rope_settings() if self.ropes else {})

    def feed_forward_lengths(self) -> int | list[int]:
        return int(self.config.intermediate_size)

    def key_value_heads(self) -> int | list[int]:
        """Return the count of key and value heads. In a hybrid, 0 marks the blocks without attention."""
        return int(self.config.num_key_value_heads)

    def constants(self) -> dict[str, Tensor]:
        """Return the tensors that stand for settings, such as Llama 3's factor for each frequency."""
        if not self.ropes or self.rope["rope_type"] != "llama3":
            return {}
        plain = self.rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        return {"rope_freqs.weight": plain.div(ROPE_INIT_FUNCTIONS["llama3"](self.config)[0])}

    def parts(self, key: str) -> list[Part]:
        block, inner = self.place(key)
        embedding = self.structure.embedding.removeprefix(self._root)
        known: Names = {**NAMES, self.structure.head: "output", embedding: "token_embd", **self.names}
        if not (names := file_names(known, inner, "" if block is None else f"blk.{block}.")):
            raise UserError(f"llama.cpp's {self.name} architecture has no place for {key}.")
        layout = self.structure.layout(key)
        shape = (*layout.shape[:-2], *layout.features) if layout.inputs_first else tuple(layout.shape)
        is_wide = len(shape) == 1 or inner.endswith("bias") or any(one in names[0] for one in ONLY_FP32)
        whole = Part(names[0], key, shape, inputs_first=layout.inputs_first, is_wide=is_wide)
        return self.arranged(whole, names, inner)

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        """Return a tensor's parts in llama.cpp's shape and order. `inner` is its key within its block."""
        return split(whole, names)

    def unbroken_width(self, key: str) -> int | None:
        """Return how many columns stay together, if the file has that matrix's in another order."""
        return None

    def prefers_float(self, key: str) -> bool:
        """Return whether quantizing that matrix would not make the file smaller."""
        return False

    def is_spare(self, name: str) -> bool:
        """Return whether another tool's file may have that tensor, though the model does not use it."""
        return name.startswith("rope_")

    def place(self, key: str) -> tuple[int | None, str]:
        """Return a tensor's block number, and its key within that block or else the language model."""
        for number, block in enumerate(self.structure.blocks):
            if key.startswith(f"{block}."):
                return number, key.removeprefix(f"{block}.")
        return None, key.removeprefix(self._root)

    def require(self, required: Required) -> None:
        if setting := unmet_setting(self.config, required):
            self.refuse(setting)

    def require_period(self, period: int, usual: str = "sliding_attention") -> None:
        """Refuse any pattern but llama.cpp's: full attention in the last of every `period` blocks."""
        kinds = [usual] * (period - 1) + ["full_attention"]
        self.require({"layer_types": ([kinds[n % period] for n in range(self.depth)],)})

    def refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"This model has {what}, which a GGUF file of the {self.name} architecture cannot express."
        )

    def _rope_settings(self) -> Settings:
        rope, kind = self.rope, self.rope["rope_type"]
        settings = {"rope.dimension_count": self.rotary_size, "rope.freq_base": float(rope["rope_theta"])}
        if local := self.config.rope_parameters.get("sliding_attention"):
            settings["rope.freq_base_swa"] = float(local["rope_theta"])
        if kind in ("linear", "yarn"):
            settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind in ("yarn", "longrope"):
            settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        return settings

    def _check_rope(self) -> None:
        if (kind := self.rope["rope_type"]) not in self.ropes:
            self.refuse(f"rope_type={kind}")
        usual = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
        for key in (*usual, "attention_factor", "mscale", "mscale_all_dim"):
            if key not in self.rope_reads and self.rope.get(key) not in (None, usual.get(key)):
                self.refuse(f"the rotary setting {key}={self.rope[key]}")
        if self.config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default") != "default":
            self.refuse("scaled rotary embeddings in its sliding layers")


def unmet_setting(config: Any, required: Required) -> str | None:
    """Return `setting=value` for the first setting that the config has with a value that is not allowed."""
    for setting, allowed in required.items():
        if (value := getattr(config, setting, allowed[0])) not in allowed:
            return f"{setting}={value}"
    return None


def file_names(known: Names, inner: str, prefix: str) -> tuple[str, ...]:
    """Return llama.cpp's names for the tensor `inner`, or none if it has no place for it."""
    owner, _, attribute = inner.rpartition(".")
    found, suffix = known.get(inner) or known.get(owner, ()), "" if inner in known else f".{attribute}"
    return tuple(f"{prefix}{name}{suffix}" for name in ((found,) if isinstance(found, str) else found))


def expert_settings(count: int, used: int, width: int) -> Settings:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}
