"""Liquid's LFM2, which has a short convolution in the place of most of its attention."""

from dataclasses import replace
from typing import ClassVar

from hwqat.targets.gguf.architecture import (
    GATE_AND_UP,
    SIGMOID,
    Architecture,
    Required,
    Settings,
    expert_settings,
)
from hwqat.targets.gguf.parts import Part


class Lfm2(Architecture):
    name = "lfm2"
    requires: ClassVar[Required] = {"conv_bias": (False,)}
    norm_epsilon = "norm_eps"
    names = {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.conv": "shortconv.conv",
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.gate_up_proj": GATE_AND_UP,
        "feed_forward.experts.down_proj": "ffn_down_exps.weight",
    }

    def check(self) -> None:
        super().check()
        self.require({"head_dim": (None, self.config.hidden_size // self.config.num_attention_heads)})

    def settings(self) -> Settings:
        return super().settings() | {"shortconv.l_cache": self.config.conv_L_cache}

    def feed_forward_lengths(self) -> int:
        """Return the MLP's real width. The config's is only where the model starts its rounding from."""
        shape = self.structure.shapes.get(f"{self.structure.blocks[0]}.feed_forward.w1.weight")
        return shape[0] if shape else int(self.config.intermediate_size)

    def key_value_heads(self) -> list[int]:
        return [self.config.num_key_value_heads * (kind != "conv") for kind in self.config.layer_types]

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        if inner == "conv.conv.weight":
            return [replace(whole, shape=whole.shape[::2])]
        return super().arranged(whole, names, inner)


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    requires = {
        **Lfm2.requires,
        "use_expert_bias": (True,),
        "norm_topk_prob": (True,),
        "routed_scaling_factor": (1,),
    }

    def settings(self) -> Settings:
        config = self.config
        return {
            **super().settings(),
            **expert_settings(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size),
            "leading_dense_block_count": config.num_dense_layers,
            "expert_gating_func": SIGMOID,
        }
