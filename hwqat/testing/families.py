"""What a type's tiny config needs beyond smaller sizes."""

from typing import Any

_TOKENS = {"vocab_size": 320}
_HEAD = {"head_dim": 16}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_HYBRID = {"layer_types": ["conv", "full_attention"]}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 64}
_IMAGE_TOKENS = {"<image>": 319, "<|extra_200|>": 318, "IMGIMGAZ": 317, "<|visual token 000000|>": 316}


def _positions(*sections: int, **more: Any) -> dict[str, Any]:
    """Return a config's rotary sections for time, height and width."""
    usual = {"rope_type": "default", "rope_theta": 10000.0}
    return {"rope_parameters": usual | {"mrope_section": list(sections)} | more}


_BY_TYPES: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},
    "blt": _TOKENS | {f"{part}_config": _TOKENS for part in ("encoder", "decoder", "patcher")},
    "chameleon emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "codegen gptj": {"rotary_dim": 8},
    "dbrx": {"tie_word_embeddings": False, "attn_config": {"clip_qkv": 8.0, "rope_theta": 10000.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]} | _EXPERTS,
    "deepseek_v2 dots1": _EXPERTS,
    "dots3_note_vision": {"adapter_input_size": 64},
    "ernie4_5_vl_moe_text": _positions(3, 3, 2) | {"moe_intermediate_size": [64, 32]},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"intermediate_size": 128},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "head_dim": 32,
        "global_head_dim": 64,
    },
    "gemma4_vision": {"head_dim": 16, "num_key_value_heads": 4},
    "glm4v_moe_text": _positions(2, 1, 1, partial_rotary_factor=0.5),
    "glm4v_text glm_ocr_text qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text": _positions(2, 3, 3),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
        "downsample_rate": "4/8",
    },
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "helium hunyuan_v1_dense ministral": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4},
    "hunyuan_vl_text": _HEAD | _positions(2, 2, 2, 2),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "lfm2": _HYBRID | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _HYBRID,
    "mamba2": {"head_dim": 32},
    "mllama_text_model": {
        "num_hidden_layers": 4,
        "cross_attention_layers": [3],
        "tie_word_embeddings": False,
    },
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "molmo2 molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "qwen3_vl_vision qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5 step3p7_text": {"sliding_window": 32},
    "udop": {"is_encoder_decoder": True},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}
CHANGES = {name: changes for names, changes in _BY_TYPES.items() for name in names.split()}
