"""DeepSeek-V3, and GLM-4.5, which has its mixture of experts under plain attention."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

import torch

from hwqat.targets.gguf.architecture import SIGMOID, Architecture, Names, Required, Settings, expert_settings
from hwqat.targets.gguf.parts import Part, neighbours_paired

LATENT_EPSILON = 1e-6  # of the norms within attention, which transformers does not take from the config


class _SigmoidExperts(Architecture):
    """After some dense blocks, a router picks experts by biased sigmoids, and shared ones always run."""

    names: ClassVar[Names] = {
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    }

    def check(self) -> None:
        super().check()
        if not self.config.n_shared_experts and self.structure.experts:
            self.refuse("n_shared_experts=0")

    def settings(self) -> Settings:
        config = self.config
        groups = {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}
        experts = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return {
            **super().settings(),
            **expert_settings(*experts),
            **(groups if config.topk_group < config.n_group else {}),
            "leading_dense_block_count": config.first_k_dense_replace,
            "expert_shared_count": config.n_shared_experts,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": bool(config.norm_topk_prob),
            "expert_weights_scale": float(config.routed_scaling_factor),
        }

    def is_spare(self, name: str) -> bool:
        """Allow also the block that predicts further tokens."""
        return super().is_spare(name) or name.startswith(f"blk.{self.depth}.")


class Glm4Moe(_SigmoidExperts):
    name = "glm4moe"
    requires: ClassVar[Required] = {}
    rope_reads = ("partial_rotary_factor",)
    names = {**_SigmoidExperts.names, "post_attention_layernorm": "post_attention_norm"}


class DeepseekV3(_SigmoidExperts):
    """All heads make their keys and values from one latent vector, and llama.cpp caches only that.

    It applies the keys' half of `kv_b_proj` to the queries instead, and so reads that half transposed.
    """

    name = "deepseek2"
    ropes = "default", "yarn"
    rope_reads = "mscale", "mscale_all_dim"
    names = {
        **_SigmoidExperts.names,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    }

    @property
    def is_exact(self) -> bool:
        return bool(self.config.rms_norm_eps == LATENT_EPSILON)

    def check(self) -> None:
        super().check()
        config, scales = self.config, (self.rope.get("mscale"), self.rope.get("mscale_all_dim"))
        if self.rope["rope_type"] == "yarn" and not (scales[0] and scales[0] == scales[1]):
            self.refuse(f"YaRN with mscale={scales[0]} and mscale_all_dim={scales[1]}")
        if not config.qk_nope_head_dim:
            self.refuse("qk_nope_head_dim=0")
        # By these sizes llama.cpp knows the published models without that rank, and then does not read it.
        if config.q_lora_rank and (self.depth in (26, 27) or (self.depth, config.vocab_size) == (48, 128256)):
            self.refuse(f"q_lora_rank={config.q_lora_rank} with {self.depth} blocks")

    def notes(self) -> list[str]:
        note = (
            f"llama.cpp gives the norms within attention rms_norm_eps={self.config.rms_norm_eps:g}, where "
            f"transformers has {LATENT_EPSILON:g}."
        )
        return super().notes() + ([] if self.is_exact else [note])

    def scheme_notes(self, quantized: Collection[str]) -> list[str]:
        cause = "llama.cpp reads the keys' half of kv_b_proj transposed, which would break its blocks"
        if not any(map(self.prefers_float, quantized)):
            return [f"{cause}, so that layer stays in float."]
        remedy = "Leaving the layer in 16 bits, with quant.skip, gives a smaller file."
        return [f"{cause}, so the file has that half's values in fp32. {remedy}"]

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings() | {
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
        if self.rope["rope_type"] == "yarn":  # for this architecture alone, the file has a tenth of it
            settings["rope.scaling.yarn_log_multiplier"] = 0.1 * self.rope["mscale_all_dim"]
        return settings

    def key_value_heads(self) -> int:
        return 1

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        config, heads = self.config, self.config.num_attention_heads
        match inner.removeprefix("self_attn.").removesuffix(".weight"):
            case "kv_b_proj":
                plain, rank = config.qk_nope_head_dim, config.kv_lora_rank
                keys, values = torch.arange(whole.shape[0]).view(heads, -1).tensor_split([plain], dim=1)
                return [
                    replace(whole, shape=(heads, rank, plain), rows=keys.flatten(), is_transposed=True),
                    replace(whole, name=names[1], shape=(*values.shape, rank), rows=values.flatten()),
                ]
            case "q_proj" | "q_b_proj" if not config.rope_interleave:
                return [self._paired(whole, heads)]
            case "kv_a_proj_with_mqa" if not config.rope_interleave:
                return [self._paired(whole, 1)]
        return super().arranged(whole, names, inner)

    def prefers_float(self, key: str) -> bool:
        """Return True for `kv_b_proj`, whose keys' half in fp32 is as large as all of it in bf16."""
        return key.endswith("kv_b_proj.weight")

    def _paired(self, whole: Part, heads: int) -> Part:
        """Return the matrix with each head's last rows, which rotate, in llama.cpp's order."""
        size = self.config.qk_rope_head_dim
        plain, rotary = torch.arange(whole.shape[0]).view(heads, -1).tensor_split([-size], dim=1)
        return replace(whole, rows=torch.cat([plain, rotary[:, neighbours_paired(size, size)]], 1).flatten())
