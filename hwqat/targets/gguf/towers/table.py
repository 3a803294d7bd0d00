"""Which of llama.cpp's projectors a wrapper has."""

from hwqat.targets.gguf.towers import gemma4, pixtral, qwen, siglip
from hwqat.targets.gguf.towers.tower import Tower

# By the model types of the wrapper and of its tower, since some wrappers take any tower.
TOWERS: dict[tuple[str, str], type[Tower]] = {
    ("idefics3", "idefics3_vision"): siglip.Idefics3,
    ("smolvlm", "smolvlm_vision"): siglip.Idefics3,
    ("gemma3", "siglip_vision_model"): siglip.Gemma3,
    ("gemma4", "gemma4_vision"): gemma4.Gemma4,
    ("lfm2_vl", "siglip2_vision_model"): siglip.Lfm2Vl,
    ("mistral3", "pixtral"): pixtral.Pixtral,
    ("qwen2_vl", "qwen2_vl_vision"): qwen.Qwen2Vl,
    ("qwen2_5_vl", "qwen2_5_vl_vision"): qwen.Qwen25Vl,
    ("qwen3_vl", "qwen3_vl_vision"): qwen.Qwen3Vl,
    ("qwen3_vl_moe", "qwen3_vl_moe_vision"): qwen.Qwen3Vl,
    ("qwen3_5", "qwen3_5_vision"): qwen.Qwen3Vl,
    ("qwen3_5_moe", "qwen3_5_moe_vision"): qwen.Qwen3Vl,
}
