"""Llama and its kin, in which llama.cpp rotates neighbouring channels."""

from dataclasses import replace

from hwqat.targets.gguf.architecture import Architecture, Settings, expert_settings
from hwqat.targets.gguf.parts import Part, neighbours_paired


class Mistral(Architecture):
    name = "llama"
    requires = {}
    ropes = (*Architecture.ropes, "llama3")

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        if inner.startswith(("self_attn.q_proj", "self_attn.k_proj")):
            return [replace(whole, rows=neighbours_paired(whole.shape[0], self.head_size))]
        return super().arranged(whole, names, inner)


class Llama(Mistral):
    window_ends_context = False


class SmolLm3(Mistral):
    name = "smollm3"
    requires = {"attention_bias": (False,), "mlp_bias": (False,)}
    ropes = Architecture.ropes

    @property
    def window(self) -> int | None:
        return super().window if "sliding_attention" in self.config.layer_types else None

    def check(self) -> None:
        """Refuse also any pattern but llama.cpp's: no rotary embedding in the last of every four blocks."""
        super().check()
        rotates = self.config.no_rope_layers[: self.depth]  # despite its name, 1 marks a block that does
        if any(bool(one) == (number % 4 == 3) for number, one in enumerate(rotates)):
            self.refuse(f"no_rope_layers={rotates}")


class Mixtral(Mistral):
    def settings(self) -> Settings:
        config = self.config
        experts = expert_settings(config.num_experts, config.num_experts_per_tok, config.intermediate_size)
        return super().settings() | experts


class Ministral3(Mistral):
    name = "mistral3"
    rope_reads = "beta_fast", "beta_slow", "mscale_all_dim", "mscale"

    def check(self) -> None:
        super().check()
        if self.rope.get("mscale") not in (None, 1):
            self.refuse(f"the rotary setting mscale={self.rope['mscale']}")

    def settings(self) -> Settings:
        rope = self.rope
        both_scales = rope.get("mscale") and rope.get("mscale_all_dim")  # transformers heeds neither alone
        return super().settings() | {
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
            "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
            "rope.scaling.yarn_log_multiplier": float(both_scales or 0),
            "attention.temperature_scale": float(rope.get("llama_4_scaling_beta") or 0),
        }


class Granite(Llama):
    name = "granite"

    def settings(self) -> Settings:
        config = self.config
        return super().settings() | {
            "attention.scale": float(config.attention_multiplier),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_scaling),
        }
