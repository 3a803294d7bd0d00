"""Gemma 4's own vision tower."""

from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm

from hwqat.targets.gguf.architecture import Settings
from hwqat.targets.gguf.parts import Part
from hwqat.targets.gguf.towers.tower import GELUS, Tower

# Each is a linear layer inside a module that may clip its input and its output.
CLIPPED = {
    **{f"self_attn.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
    "self_attn.o_proj": "attn_out",
    **{f"mlp.{kind}_proj": f"ffn_{kind}" for kind in ("gate", "up", "down")},
}


class Gemma4(Tower):
    projector = "gemma4v"
    modules = "model.vision_tower", "model.embed_vision"
    block_names = {
        **CLIPPED,
        **{f"{ours}.linear": theirs for ours, theirs in CLIPPED.items()},
        "input_layernorm": "ln1",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    }
    names = {
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embedding_projection": "mm.input_projection",
    }
    requires = {"hidden_activation": GELUS}

    @property
    def image_size(self) -> int:
        """A small side, since the tower takes any."""
        return int(4 * self.config.pooling_kernel_size * self.config.patch_size)

    def obstacle(self) -> str | None:
        config = self.config
        if config.num_key_value_heads != (heads := config.num_attention_heads):
            return f"num_key_value_heads={config.num_key_value_heads}"
        if config.head_dim * heads != config.hidden_size:
            return f"head_dim={config.head_dim}"
        return self.other_rope(100) or super().obstacle()

    def settings(self) -> Settings:
        return super().settings() | {
            "vision.attention.layer_norm_epsilon": float(self.config.rms_norm_eps),
            "vision.projector.scale_factor": self.config.pooling_kernel_size,
        }

    def arranged(self, part: Part) -> list[Part]:
        return [self._as_kernel(part) if part.name == "v.patch_embd.weight" else part]

    def with_known_fault(self, model: Any, image: Any) -> tuple[Tensor, str]:
        pooled = self._outputs(model, image).last_hidden_state.flatten(0, -2)
        projected = model.model.embed_vision.embedding_projection(pooled)
        return rms_norm(projected, projected.shape[-1:], eps=self.config.rms_norm_eps), (
            "This build of llama.cpp normalizes Gemma 4's image features after their projection, where the "
            "model does so before it. Use a newer one for images."
        )
