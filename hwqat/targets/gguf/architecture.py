"""A model's config in llama.cpp's terms. What llama.cpp would compute in another way is refused."""

from dataclasses import dataclass
from typing import Any, NoReturn

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hwqat.errors import UserError

ARCH = gguf.MODEL_ARCH


@dataclass(frozen=True)
class Family:
    arch: gguf.MODEL_ARCH
    window_period: int | None = None
    """llama.cpp slides the attention window in all layers but the last of every so many."""
    layers_of_27b: int | None = None
    """By this depth llama.cpp knows the model that scales attention by the width over the heads."""

    @property
    def is_gemma(self) -> bool:
        return self.arch in (ARCH.GEMMA, ARCH.GEMMA2, ARCH.GEMMA3)


FAMILIES = {
    "llama": Family(ARCH.LLAMA),
    "mistral": Family(ARCH.LLAMA),
    "mixtral": Family(ARCH.LLAMA),
    "qwen2": Family(ARCH.QWEN2),
    "qwen3": Family(ARCH.QWEN3),
    "qwen3_moe": Family(ARCH.QWEN3MOE),
    "gemma": Family(ARCH.GEMMA),
    "gemma2": Family(ARCH.GEMMA2, window_period=2, layers_of_27b=46),
    "gemma3_text": Family(ARCH.GEMMA3, window_period=6, layers_of_27b=62),
}


class Architecture:
    def __init__(self, config: Any) -> None:
        if config.model_type not in FAMILIES:
            raise UserError(
                f"hwqat writes GGUF for the model types {', '.join(FAMILIES)}, not {config.model_type}."
            )
        self.config = config
        self.family = FAMILIES[config.model_type]
        self.name: str = gguf.MODEL_ARCH_NAMES[self.family.arch]
        self.head_size: int = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.notes: list[str] = []
        self._rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        self._check_layers()
        self._check_rope()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        if config.model_type in ("mixtral", "qwen3_moe"):
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(
                getattr(config, "moe_intermediate_size", config.intermediate_size)
            )
        if self.family.arch == ARCH.GEMMA2:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if self.family.is_gemma and (cap := getattr(config, "final_logit_softcapping", None)):
            writer.add_final_logit_softcapping(cap)
        self._describe_context(writer)
        self._describe_rope(writer)

    def rope_divisors(self) -> Tensor | None:
        """Llama 3 stretches each rotary frequency by its own factor. llama.cpp reads them as a tensor."""
        if self._rope["rope_type"] != "llama3":
            return None
        plain: Tensor = self._rope["rope_theta"] ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        return plain.div(ROPE_INIT_FUNCTIONS["llama3"](self.config)[0])

    def _describe_context(self, writer: gguf.GGUFWriter) -> None:
        context, window = self.config.max_position_embeddings, getattr(self.config, "sliding_window", None)
        if self.family.window_period:
            writer.add_sliding_window(self.config.sliding_window)
        elif window and window < context and self.config.model_type != "llama":
            context = window
            self.notes.append(
                f"llama.cpp has no sliding window for this family, so the context ends at {window} tokens."
            )
        writer.add_context_length(context)

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        rope = self._rope
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if local := self.config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(local["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _check_layers(self) -> None:
        config, family = self.config, self.family
        required: dict[str, tuple[object, ...]] = {
            "hidden_act": ("gelu_pytorch_tanh", "gelu") if family.is_gemma else ("silu",),
            "hidden_activation": ("gelu_pytorch_tanh", None),
            "use_bidirectional_attention": (False, None),
        }
        if family.arch not in (ARCH.LLAMA, ARCH.QWEN2):
            required["attention_bias"] = (False,)
        if family.arch in (ARCH.GEMMA, ARCH.GEMMA2):
            required["tie_word_embeddings"] = (True,)
        if family.arch == ARCH.QWEN3MOE:
            required |= {
                "norm_topk_prob": (True,),
                "decoder_sparse_step": (1,),
                "mlp_only_layers": ([], None),
            }
        if period := family.window_period:
            kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
            is_27b = config.num_hidden_layers == family.layers_of_27b
            width = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
            required["layer_types"] = ([kinds[n % period] for n in range(config.num_hidden_layers)],)
            required["query_pre_attn_scalar"] = (width,)
        for key, allowed in required.items():
            if (value := getattr(config, key, allowed[0])) not in allowed:
                self._refuse(f"{key}={value}")
        for key in (
            ("attn_logit_softcapping", "final_logit_softcapping") if family.arch == ARCH.GEMMA2 else ()
        ):
            if not getattr(config, key):
                self._refuse(f"no {key}")

    def _check_rope(self) -> None:
        kind, rope = self._rope["rope_type"], self._rope
        if kind not in ("default", "linear", "yarn") and (kind, self.family.arch) != ("llama3", ARCH.LLAMA):
            self._refuse(f"rope_type={kind}")
        usual = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
        for key in (*usual, "attention_factor", "mscale", "mscale_all_dim"):
            if rope.get(key) not in (None, usual.get(key)):
                self._refuse(f"the rotary setting {key}={rope[key]}")
        if self.config.rope_parameters.get("sliding_attention", {}).get("rope_type", "default") != "default":
            self._refuse("scaled rotary embeddings in its sliding layers")

    def _refuse(self, what: str) -> NoReturn:
        raise UserError(
            f"This model has {what}, which a GGUF file of the {self.name} architecture cannot express."
        )
