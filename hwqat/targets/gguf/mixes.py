"""Which type llama-quantize gives each tensor, as its `llama_tensor_get_type` chooses."""

from functools import cache, partial

from hwqat.grids.i_quants import FORMATS
from hwqat.grids.schemes import GRIDS, MIXES
from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.families.table import prefers_float, unbroken_width

# For a row that 256 does not divide.
FALLBACKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    **dict.fromkeys(("iq4_xs", *FORMATS), "iq4_nl"),
}
KINDS = {
    # A fused layer counts as the values in it.
    **dict.fromkeys(("v_proj", "in_proj_qkv", "query_key_value", "attn.c_attn"), "value"),
    **dict.fromkeys(("o_proj", "self_attn.out_proj", "attn.c_proj", "attention.dense"), "output"),
    **dict.fromkeys(("down_proj", "mlp.c_proj", "dense_4h_to_h", ".w2", "output_linear"), "down"),
    "k_proj": "key",
}
LEFT_IN_FLOAT = "per_layer_model_projection.weight"


def tensor_type(spec: ModelSpec, key: str, asked: str) -> str | None:
    """Return a tensor's type under the mix or type `asked`, or None if it stays in float."""
    if spec.structure.for_llama_cpp and prefers_float(spec, key):
        return None
    structure, name = spec.structure, MIXES.get(asked, asked)
    if structure.role(key) == "embedding":
        head = f"{structure.head}.weight"
        name = "q6_k" if key in (head, structure.ties.get(head)) else name
    elif asked in MIXES:
        if key.endswith(LEFT_IN_FLOAT):
            return None
        name = _in_mix(spec, key, asked) or name
    fitting = (one for one in (name, FALLBACKS.get(name)) if one)
    width = unbroken_width(spec, key)
    found = next((one for one in fitting if width % GRIDS[one].block_size == 0), None)
    return found if found or asked in MIXES else FALLBACKS.get(name, name)


def _in_mix(spec: ModelSpec, key: str, mix: str) -> str | None:
    """Return the type that the mix gives a tensor, or None for its base type."""
    structure, config = spec.structure, spec.config.get_text_config()
    kind_of = partial(_kind, splits_gates=structure.for_llama_cpp)
    kind = kind_of(key)
    place = next((n for n, block in enumerate(structure.blocks) if key.startswith(f"{block}.")), None)
    if place is None:
        return None
    depth = len(structure.blocks)
    has_8_experts = any(structure.shapes[one][0] == 8 for one in structure.experts)
    # Not every block of a hybrid has each kind. Values count among themselves, and so do plain MLPs.
    if kind == "value" or (kind == "down" and not structure.experts):
        alike = [one for one in structure.keys if kind_of(one) == kind and structure.is_in_block(one)]
        place, depth = alike.index(key), len(alike) if kind == "value" else depth
    # The first and the last eighth of the blocks, and every third between.
    more_bits = place < depth // 8 or place >= 7 * depth // 8 or (place - depth // 8) % 3 == 2
    match kind, mix:
        case "key" | "value", _ if has_8_experts:
            return "q8_0"
        case "value" | "down", "q4_k_m" | "q5_k_m" if more_bits:
            return "q6_k"
        case "value", _ if depth == 80 and config.num_attention_heads != config.num_key_value_heads:
            return "q5_k"  # the 70B models, whose value matrices are small
        case "value", "q4_k_s" if place < 4:
            return "q5_k"
        case "down", "q4_k_s" if place < depth // 8:
            return "q5_k"
        case "value", "q3_k_m":
            return "q5_k" if place < 2 else "q4_k"
        case "down", "q3_k_m":
            return "q5_k" if place < depth // 16 else "q4_k"
        case "output", _ if has_8_experts:
            return "q5_k"
        case "output", "q3_k_m":
            return "q4_k"
    return None


@cache
def _kind(key: str, splits_gates: bool) -> str | None:
    """Return a tensor's kind. Only its GGUF file splits the gates from the values of Qwen3-Next's layer."""
    layer = key.removesuffix(".weight")
    if splits_gates and layer.endswith("in_proj_qkvz"):
        return "value"
    return next((kind for ending, kind in KINDS.items() if layer.endswith(ending)), None)
