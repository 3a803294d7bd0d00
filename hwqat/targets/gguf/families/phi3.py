"""Phi-3 and Phi-4, whose fused layers llama.cpp keeps fused."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hwqat.targets.gguf.architecture import Architecture, Settings


class Phi3(Architecture):
    name = "phi3"
    ropes = "default", "longrope"
    rope_reads = "partial_rotary_factor", "attention_factor"
    names = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}

    def check(self) -> None:
        super().check()
        self.require({"head_dim": (None, self.config.hidden_size // self.config.num_attention_heads)})

    def notes(self) -> list[str]:
        if not self._is_long:
            return super().notes()
        length = self.rope["original_max_position_embeddings"]
        note = f"With a context (-c) over {length}, llama.cpp takes LongRoPE's long factors for any text."
        return [*super().notes(), note]

    def settings(self) -> Settings:
        if not self._is_long:
            return super().settings()
        factor = ROPE_INIT_FUNCTIONS["longrope"](self.config)[1]
        return super().settings() | {"rope.scaling.attn_factor": float(factor)}

    def constants(self) -> dict[str, Tensor]:
        kinds = ("long", "short") if self._is_long else ()
        factors = {kind: self.rope[f"{kind}_factor"] for kind in kinds}
        return {f"rope_factors_{kind}.weight": torch.tensor(factors[kind]).float() for kind in kinds}

    @property
    def _is_long(self) -> bool:
        return bool(self.rope["rope_type"] == "longrope")
