"""The shapes that decide how much memory a runtime needs beside a model's weights."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

from hwqat.errors import UserError
from hwqat.models.spec import ModelSpec

FUSED_ATTENTION = {"qkv_proj", "c_attn", "query_key_value", "Wqkv"}
# The settings whose product is the state of one block, in gated DeltaNet and in two families of Mamba-2.
STATES = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state"),
)
# An MLP holds its gate, its input and their product at once, beside a few tensors of the model's width.
WIDE_TENSORS, NARROW_TENSORS = 3, 5


@dataclass(frozen=True)
class ServingBytes:
    cache: int
    buffers: int


@dataclass(frozen=True)
class ServingShape:
    """Counts of values. Those of the cache are summed over the blocks."""

    full: int
    """A token's keys and values, in the blocks that see all tokens."""
    sliding: int
    """The same in the blocks that see only the last `window` tokens."""
    window: int
    state: int
    """What the recurrent blocks keep for one sequence."""
    wide: int
    """The most that one token has within a block at once."""
    narrow: int
    """What it has beside that."""

    @classmethod
    def of(cls, spec: ModelSpec) -> "ServingShape":
        structure, config = spec.structure, spec.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(structure.blocks)
        full = sliding = state = widest = 0
        for block, kind in zip(structure.blocks, kinds, strict=False):
            layers = [name for name in structure.linear if name.startswith(f"{block}.")]
            outputs = {
                name.rpartition(".")[2]: structure.layout(f"{name}.weight").features[0] for name in layers
            }
            widest = max([widest, *outputs.values()])
            state += _state(spec, block)
            if kind == "sliding_attention":
                sliding += _keys_and_values(config, outputs)
            else:
                full += _keys_and_values(config, outputs)
        if not (full or sliding or state):
            raise _unknown(spec)
        width, used = (
            config.hidden_size,
            getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1,
        )
        expert = max((structure.layout(key).features[1] for key in structure.experts), default=0)
        latent = config.num_attention_heads * (getattr(config, "kv_lora_rank", None) or 0)
        by_block = len(structure.blocks) * (getattr(config, "hidden_size_per_layer_input", None) or 0)
        window = (getattr(config, "sliding_window", None) or 0) if sliding else 0
        wide, narrow = max(widest, used * expert, latent), NARROW_TENSORS * width + WIDE_TENSORS * by_block
        return cls(full, sliding, window, state, WIDE_TENSORS * wide, narrow)

    def cache_bytes(self, tokens: int, kept: int | None, sequences: int = 1, itemsize: int = 2) -> int:
        """Return the cache's size, if sliding blocks keep at most `kept` tokens. States are in fp32."""
        values = self.full * tokens + self.sliding * min(tokens, kept or tokens)
        return itemsize * values + 4 * sequences * self.state


def rounded_up(tokens: int, multiple: int) -> int:
    return ceil(tokens / multiple) * multiple


def _keys_and_values(config: Any, outputs: dict[str, int]) -> int:
    """Return what a block caches for a token, from its layers' widths. One that shares a cache has none."""
    if outputs.keys() & FUSED_ATTENTION:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return int(2 * size * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads))
    return outputs.get("kv_a_proj_with_mqa") or 2 * outputs.get("k_proj", 0)


def _state(spec: ModelSpec, block: str) -> int:
    """Return the values that a block keeps for its convolutions and any scan."""
    structure, config = spec.structure, spec.config.get_text_config()
    shapes = {key: one for key, one in structure.shapes.items() if key.startswith(f"{block}.")}
    kernels = [one for key, one in shapes.items() if "conv" in key and len(one) == 3]
    values = sum(channels * (length - 1) for channels, _, length in kernels)
    if not any(key.endswith("A_log") for key in shapes):
        return values
    for names in STATES:
        if all(hasattr(config, name) for name in names):
            return values + int(prod(getattr(config, name) for name in names))
    raise _unknown(spec)


def _unknown(spec: ModelSpec) -> UserError:
    cause = f"hwqat cannot count the cache of a {spec.config.model_type} model"
    return UserError(f"{cause}. Set quant.size in place of quant.serve_memory.")
