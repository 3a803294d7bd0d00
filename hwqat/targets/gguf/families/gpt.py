"""OpenAI's GPT-2 and gpt-oss."""

from dataclasses import replace

import torch

from hwqat.targets.gguf.architecture import Architecture, Settings, expert_settings
from hwqat.targets.gguf.parts import Part


class Gpt2(Architecture):
    name = "gpt2"
    ropes = ()
    requires = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }
    norm_epsilon = "layer_norm_epsilon"
    names = {
        "wpe": "position_embd",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
    }

    def settings(self) -> Settings:
        return {key.replace("_rms", ""): value for key, value in super().settings().items()}

    def feed_forward_lengths(self) -> int:
        return int(self.config.n_inner or 4 * self.config.n_embd)

    def key_value_heads(self) -> int:
        return int(self.config.n_head)


class GptOss(Architecture):
    name = "gpt-oss"
    requires = {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7,)}
    rope_reads = ("truncate",)
    names = {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }

    window_ends_context = False

    def check(self) -> None:
        super().check()
        self.require_period(2)

    def notes(self) -> list[str]:
        """Note truncate=False. Every published gpt-oss has it, so a refusal would leave none."""
        if self.rope.get("truncate", True):
            return []
        return ["llama.cpp rounds the ends of YaRN's ramp to whole channels, which truncate=False does not."]

    def settings(self) -> Settings:
        config = self.config
        experts = expert_settings(config.num_experts, config.num_experts_per_tok, config.intermediate_size)
        return super().settings() | experts | {"attention.sliding_window": config.sliding_window}

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        """Separate the gate and up matrices, whose outputs alternate."""
        if whole.key in self.structure.ties.values():  # here llama.cpp has no tied head
            return [whole, replace(whole, name="output.weight")]
        if len(names) == 1:
            return [whole]
        count, height, *width = whole.shape
        half = replace(whole, shape=(count, height // 2, *width))
        return [
            replace(half, name=name, rows=torch.arange(first, count * height, 2))
            if width
            else replace(half, name=name, columns=torch.arange(first, height, 2))
            for first, name in enumerate(names)
        ]
