"""Processors for tiny image-text models, under which an image is a few tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwqat.testing.configs import merged
from hwqat.testing.text import make_tokenizer

VOCABULARY = 352
# As many published ones do, it takes only a list of parts.
TEMPLATE = (
    "{% for message in messages %}{{ '<|start|>' + message.role + '\n' }}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class TinyProcessor:
    settings: dict[str, Any]  # of processor_config.json
    images: dict[str, Any]  # of preprocessor_config.json
    tokens: dict[str, str]
    placeholder: str
    """What the chat template writes for an image."""
    model: dict[str, Any]
    """What the model's config must have to match."""

    def write(self, folder: Path) -> Any:
        """Write the processor's files, and return its tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "processor_config.json").write_text(json.dumps(self.settings))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.images))
        return make_tokenizer(self.tokens, TEMPLATE.replace("IMAGE", self.placeholder))

    def config(self, tokenizer: Any) -> dict[str, Any]:
        ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in self.tokens.items()}
        return merged(ids | {"text_config": {"vocab_size": VOCABULARY}}, self.model)


_QWEN = TinyProcessor(
    {"processor_class": "Qwen3VLProcessor"},
    {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96},
        "patch_size": 16,
        "merge_size": 2,
        "temporal_patch_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    {f"{name}_token": f"<|{name}_pad|>" for name in ("image", "video")}
    | {f"vision_{name}_token": f"<|vision_{name}|>" for name in ("start", "end")},
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"vision_config": {"num_position_embeddings": 16}},
)
PROCESSORS = {
    "idefics3": TinyProcessor(
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 64},
        },
        {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        "<image>",
        {"scale_factor": 2, "vision_config": {"image_size": 64, "patch_size": 16}},
    ),
    "gemma3": TinyProcessor(
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "<start_of_image>",
        {"mm_tokens_per_image": 4, "vision_config": {"image_size": 64, "patch_size": 16}},
    ),
    "gemma4": TinyProcessor(
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "feature_extractor_type": "Gemma4AudioFeatureExtractor",
            "max_soft_tokens": 70,
        },
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
        | {"video_token": "<|video|>"},
        "<|image|>",
        {
            "vision_config": {"position_embedding_size": 256},
            "text_config": {"vocab_size_per_layer_input": VOCABULARY},
        },
    ),
    "mllama": TinyProcessor(
        {"processor_class": "MllamaProcessor"},
        {"image_processor_type": "MllamaImageProcessor", "size": {"height": 28, "width": 28}},
        {"image_token": "<|image|>", "python_token": "<|python_tag|>", "bos_token": "<|begin_of_text|>"},
        "<|image|>",
        {"vision_config": {"image_size": 28}},
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
