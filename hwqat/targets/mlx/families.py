"""The families that mlx-lm has: which settings it follows in each, and its names for their layers.

It has a file for each family, which passes over any setting that it does not know.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

# What mlx-lm takes for granted, in any family whose config has the setting.
ASSUMED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "clip_qkv": (None,),
    "final_logit_softcapping": (None,),
    "use_bidirectional_attention": (None, False, "vision"),
}
BIASES = "attention_bias", "mlp_bias"
SCALED = "default", "linear", "llama3", "yarn"
TIED, UNTIED = {"tie_word_embeddings": (True,)}, {"tie_word_embeddings": (False,)}


@dataclass(frozen=True)
class Family:
    ropes: tuple[str, ...] = SCALED
    reads: tuple[str, ...] = ("head_dim",)
    """The settings it honours, of `ASSUMED`, `head_dim`, `sliding_window` and `partial_rotary_factor`."""
    assumes: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns in a layer's name, and what it has in their place."""
    reads_floats: bool = True
    """Whether it reads a float model as transformers saves it."""
    alternates: bool = False
    """Whether the outputs of an expert's gate and up matrices take turns, and do not come in two runs."""


FAMILIES = {
    "llama": Family(reads=("head_dim", *BIASES)),
    "mistral": Family(),
    "ministral3": Family(),
    "mixtral": Family(("default",), (), renames={r"\.mlp\.": ".block_sparse_moe."}),
    "smollm3": Family(reads=("head_dim", "sliding_window", *BIASES)),
    "qwen2": Family(reads=()),
    "qwen2_moe": Family(
        ("default",),
        (),
        {
            "tie_word_embeddings": (False,),
            "norm_topk_prob": (False,),
            "qkv_bias": (True,),
            "decoder_sparse_step": (1,),
            "mlp_only_layers": (None, []),
        },
    ),
    "qwen3": Family(),
    "qwen3_moe": Family(("default",)),
    "gemma": Family(("default",), assumes=TIED | {"hidden_act": ("gelu", "gelu_pytorch_tanh")}),
    "gemma2": Family(("default",), ("head_dim", "final_logit_softcapping"), TIED),
    "gemma3_text": Family(reads=("head_dim", "sliding_window")),
    "gemma4_text": Family(
        ("default", "proportional"),
        ("head_dim", "sliding_window", "final_logit_softcapping", "partial_rotary_factor"),
        renames={r"\.switch_mlp\.": ".experts.switch_glu."},
    ),
    "phi3": Family(("default", "longrope"), ("partial_rotary_factor",)),
    "granite": Family(reads=BIASES),
    "olmo2": Family(reads=("head_dim", "attention_bias")),
    "olmoe": Family(reads=("head_dim", "attention_bias")),
    "lfm2": Family(("default",), (), TIED),
    "lfm2_moe": Family(
        ("default",),
        (),
        TIED,
        {r"\.w1$": ".gate_proj", r"\.w3$": ".up_proj", r"\.w2$": ".down_proj"},
        reads_floats=False,
    ),
    "gpt_oss": Family(
        reads=("head_dim", "sliding_window", "truncate"),
        assumes=UNTIED | {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7,)},
        renames={r"\.switch_mlp\.": ".experts."},
        reads_floats=False,
        alternates=True,
    ),
    "nemotron_h": Family(
        reads=("head_dim", *BIASES),
        assumes=UNTIED | {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",), "use_bias": (False,)},
        renames={
            "^model": "backbone",
            r"(?<=switch_mlp\.)up_proj": "fc1",
            r"(?<=switch_mlp\.)down_proj": "fc2",
        },
        reads_floats=False,
    ),
    "granitemoehybrid": Family(
        ("default",),
        ("attention_bias",),
        {"mamba_n_groups": (1,)},
        {r"\.router$": ".router.layer"},
        reads_floats=False,
    ),
}
_QWEN35 = Family(("default", "yarn"), ("head_dim", "partial_rotary_factor"))
# The language models of each wrapper. mlx-lm runs those alone, and knows some under no other type.
WRAPPERS = {
    "gemma3": {"gemma3_text": FAMILIES["gemma3_text"]},
    "gemma4": {"gemma4_text": FAMILIES["gemma4_text"]},
    "mistral3": {name: FAMILIES[name] for name in ("mistral", "ministral3")},
    "qwen2_vl": {"qwen2_vl_text": Family(("default",), ())},
    "qwen2_5_vl": {"qwen2_5_vl_text": Family(("default",), ())},
    "qwen3_vl": {"qwen3_vl_text": Family(("default",))},
    "qwen3_vl_moe": {"qwen3_vl_moe_text": Family(("default",), assumes=UNTIED)},
    "qwen3_5": {"qwen3_5_text": _QWEN35},
    "qwen3_5_moe": {"qwen3_5_moe_text": _QWEN35},
}
IN_WRAPPERS = {
    r"^model\.language_model": "language_model.model",
    "^lm_head": "language_model.lm_head",
    r"^model\.visual": "vision_tower",
    r"^model\.": "",
}
