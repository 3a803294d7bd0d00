"""A tiny model of each family that llama.cpp runs, with every setting and tensor made to matter."""

import torch

from hwqat.sources.source import ModelSource
from hwqat.testing import make_model

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SECTIONS = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "rope_parameters": SECTIONS | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 16,
    "final_logit_softcapping": 8.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
ROUTED = {
    "num_hidden_layers": 3,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
DEEPSEEK = ROUTED | {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 8}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
GRANITE4 = GRANITE | {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 96,
    "num_local_experts": 4,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "long_factor": [1.0, 2.0, 3.0, 5.0],
    "short_factor": [1.0, 1.1, 1.2, 1.3],
}
# By the model type, and after a space what tells its variants apart.
MODELS = {
    "qwen3_5_text": QWEN35,
    "qwen3_next": QWEN35
    | EXPERTS
    | {"shared_expert_intermediate_size": 96, "rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
    "qwen3_5_moe_text": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 96},
    "gemma4_text shared": GEMMA4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    # Its tiny config would otherwise take three words for these marks, and read them as padding.
    "gemma4_unified": {"text_config": UNIFIED, "image_token_id": 320, "audio_token_id": 321}
    | {"video_token_id": 322},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 96, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "deepseek_v3 plain queries": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "tie_word_embeddings": False},
    "glm4_moe": ROUTED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "smollm3": {"num_hidden_layers": 5},
    "gpt_oss": {
        "head_dim": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 16,
        "rope_parameters": YARN,
    },
    "lfm2": LFM2 | {"block_auto_adjust_ff_dim": True, "block_multiple_of": 32},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1},
    "nemotron_h": NEMOTRON
    | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"], "mlp_bias": True},
    "nemotron_h experts": NEMOTRON
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"], "moe_latent_size": 32}
    | {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 96},
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": GRANITE4,
    "granitemoehybrid dense": GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granitemoehybrid attention": GRANITE4
    | {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["full_attention"] * 2},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
    "gpt2": {},
}


def enliven(folder, spread=0.3):
    """Norms, biases, decays and sinks start as constants, under which a wrong order would pass."""
    source, generator = ModelSource(str(folder)), torch.Generator().manual_seed(0)
    model = source.load_with_transformers()
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
        if key.endswith(("_min", "_max")):  # the bounds of a clipped layer
            tensor.fill_(1.5 if key.endswith("_max") else -1.5)
        elif key.endswith(("std_bias", "std_scale")):
            tensor.copy_(1 + spread * noise)
        elif tensor.ndim == 1 or key.endswith(("bias", "conv1d.weight", "conv.conv.weight")):
            tensor += spread * noise
        elif tensor.std() < 0.05:  # some families start a router at zero, or scale their outputs down
            tensor += noise / tensor[0].numel() ** 0.5 if tensor.ndim != 3 else noise / 8
    model.save_pretrained(folder)
    return str(folder)


def make_family(folder, name, **changes):
    return enliven(make_model(folder, name.split()[0], **MODELS[name] | changes))
