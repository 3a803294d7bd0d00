"""Which of llama.cpp's architectures a model has."""

from hwqat.errors import UserError
from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.architecture import Architecture
from hwqat.targets.gguf.families import deepseek, gemma, gpt, lfm2, llama, mamba, phi3, qwen

FAMILIES: dict[str, type[Architecture]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "mixtral": llama.Mixtral,
    "ministral3": llama.Ministral3,
    "smollm3": llama.SmolLm3,
    "granite": llama.Granite,
    "granitemoehybrid": mamba.GraniteHybrid,
    "nemotron_h": mamba.NemotronH,
    "qwen2": qwen.Qwen2,
    "qwen2_vl_text": qwen.Qwen2Vl,
    "qwen2_5_vl_text": qwen.Qwen2Vl,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen.Qwen3Next,
    "qwen3_vl_text": qwen.Qwen3Vl,
    "qwen3_vl_moe_text": qwen.Qwen3VlMoe,
    "qwen3_5_text": qwen.Qwen35,
    "qwen3_5_moe_text": qwen.Qwen35Moe,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "gemma4_unified_text": gemma.Gemma4Unified,
    "deepseek_v3": deepseek.DeepseekV3,
    "glm4_moe": deepseek.Glm4Moe,
    "gpt2": gpt.Gpt2,
    "gpt_oss": gpt.GptOss,
    "lfm2": lfm2.Lfm2,
    "lfm2_moe": lfm2.Lfm2Moe,
    "phi3": phi3.Phi3,
}
# Given text alone, these compute what the language model inside them does. Other wrappers may not.
WRAPPERS = (
    *("gemma3", "gemma4", "gemma4_unified", "idefics3", "lfm2_vl", "mistral3", "qwen2_vl", "qwen2_5_vl"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "smolvlm"),
)


def find_architecture(spec: ModelSpec) -> Architecture | None:
    config = spec.config.get_text_config() if spec.config.model_type in WRAPPERS else spec.config
    return FAMILIES[config.model_type](spec) if config.model_type in FAMILIES else None


def checked_architecture(spec: ModelSpec) -> Architecture:
    if not (architecture := find_architecture(spec)):
        outer, inner = spec.config.model_type, spec.config.get_text_config().model_type
        kinds = sorted({name.removesuffix("_text") for name in (*FAMILIES, *WRAPPERS)})
        found = f"{outer} around {inner}" if outer in WRAPPERS else outer
        raise UserError(f"hwqat writes GGUF for the model types {', '.join(kinds)}, not {found}.")
    architecture.check()
    return architecture


def unbroken_width(spec: ModelSpec, key: str) -> int:
    """Return the width that the blocks of that matrix's scheme must divide."""
    architecture = find_architecture(spec)
    return (architecture and architecture.unbroken_width(key)) or spec.structure.width(key)


def prefers_float(spec: ModelSpec, key: str) -> bool:
    """Return whether that matrix stays in float unless the user gives it a scheme."""
    architecture = find_architecture(spec)
    return bool(architecture and architecture.prefers_float(key))
