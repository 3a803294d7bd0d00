"""Gemma, in its four generations."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hwqat.targets.gguf.architecture import Architecture, Settings, expert_settings
from hwqat.targets.gguf.parts import PLUS_ONE, Part

NEVER_TURNS = 1e30  # llama.cpp divides a rotary frequency by it


class Gemma(Architecture):
    name = "gemma"
    activations = "gelu_pytorch_tanh", "gelu"
    requires = {
        **Architecture.requires,
        "hidden_activation": ("gelu_pytorch_tanh", None),
        "use_bidirectional_attention": (False, None),
    }
    is_tied = True

    def settings(self) -> Settings:
        cap = getattr(self.config, "final_logit_softcapping", None)
        return super().settings() | ({"final_logit_softcapping": float(cap)} if cap else {})

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        return [replace(whole, change=PLUS_ONE) if "norm" in inner else whole]


class _Sliding(Gemma):
    names = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    window_ends_context = False

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.config.sliding_window}

    def require_scaling(self, depth_of_27b: int) -> None:
        """Refuse a scaling of attention other than llama.cpp's, which knows the 27B model by its depth."""
        config, is_27b = self.config, self.depth == depth_of_27b
        width = config.hidden_size // config.num_attention_heads if is_27b else self.head_size
        self.require({"query_pre_attn_scalar": (width,)})


class Gemma2(_Sliding):
    name = "gemma2"

    def check(self) -> None:
        super().check()
        self.require_period(2)
        self.require_scaling(46)
        for key in "attn_logit_softcapping", "final_logit_softcapping":
            if not getattr(self.config, key):
                self.refuse(f"no {key}")

    def settings(self) -> Settings:
        return super().settings() | {"attn_logit_softcapping": float(self.config.attn_logit_softcapping)}


class Gemma3(_Sliding):
    name = "gemma3"
    is_tied = False

    def check(self) -> None:
        super().check()
        self.require_period(6)
        self.require_scaling(62)


class Gemma4Unified(_Sliding):
    """Gemma 4 without experts and without an embedding for each block."""

    name = "gemma4"
    is_tied = False
    requires = {**Gemma.requires, "use_bidirectional_attention": (None, "vision")}
    ropes = "default", "proportional"
    rope_reads = ("partial_rotary_factor",)
    names = {**_Sliding.names, "layer_scalar": "layer_output_scale.weight"}

    @property
    def head_size(self) -> int:
        """The size under full attention, which the last block always has."""
        return int(self._blocks[-1].head_dim)

    @property
    def rotary_size(self) -> int:
        return self.head_size

    def check(self) -> None:
        super().check()
        config = self.config
        # llama.cpp takes the shared keys and values from the last two blocks that have their own.
        last_own = config.layer_types[: self.depth - config.num_kv_shared_layers][-2:]
        if config.num_kv_shared_layers and last_own != ["sliding_attention", "full_attention"]:
            self.refuse(f"num_kv_shared_layers={config.num_kv_shared_layers} after {' and '.join(last_own)}")
        sizes = {(kind, one.head_dim) for kind, one in zip(config.layer_types, self._blocks, strict=True)}
        if len(sizes) > len(set(config.layer_types)):
            self.refuse("several sizes of head in one kind of block")

    def settings(self) -> Settings:
        config, slides = self.config, [kind == "sliding_attention" for kind in self.config.layer_types]
        local = self._blocks[slides.index(any(slides))].head_dim
        return {
            **super().settings(),
            **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), local),
            "rope.dimension_count_swa": local,
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": 0,
        }

    def feed_forward_lengths(self) -> list[int]:
        return [self.structure.shapes[f"{block}.mlp.up_proj.weight"][0] for block in self.structure.blocks]

    def key_value_heads(self) -> list[int]:
        return [block.num_key_value_heads for block in self._blocks]

    def constants(self) -> dict[str, Tensor]:
        """Return the rotary divisors. Under full attention only the fastest pairs turn."""
        rope = self.rope if self.rope["rope_type"] == "proportional" else {}
        divisors = torch.full((self.head_size // 2,), NEVER_TURNS)
        divisors[: int(rope.get("partial_rotary_factor", 1) * self.head_size // 2)] = rope.get("factor", 1)
        return {"rope_freqs.weight": divisors}

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        """Return the tensor unchanged: this generation's norms multiply by their weight alone."""
        return [whole]

    def is_spare(self, name: str) -> bool:
        """Allow also the key and value layers of a block that shares another's."""
        shared = range(self.depth - self.config.num_kv_shared_layers, self.depth)
        unused = tuple(f"blk.{number}.attn_{kind}" for number in shared for kind in "kv")
        return super().is_spare(name) or name.startswith(unused)

    @property
    def _blocks(self) -> list[Any]:
        return [self.config.per_layer_config[number] for number in range(self.depth)]


class Gemma4(Gemma4Unified):
    names = {
        **Gemma4Unified.names,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }

    def check(self) -> None:
        super().check()
        if self.config.hidden_size_per_layer_input:
            self.require({"vocab_size_per_layer_input": (self.config.vocab_size,)})

    def settings(self) -> Settings:
        config = self.config
        experts = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        return {
            **super().settings(),
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            **(expert_settings(*experts) if config.enable_moe_block else {}),
        }
