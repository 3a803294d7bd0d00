"""Which parts of Llama 3.2 Vision and Llama 4 are trained, and their processors' settings."""

from hwqat.config.torchtune.document import Document
from hwqat.errors import UserError

# As patterns for transformers' names. Llama 3.2 Vision attends to images in its blocks 3, 8, 13 and so on.
_TOWERS = {"decoder": ["language_model"], "encoder": ["vision_model"], "fusion": ["multi_modal_projector"]}
PARTS = {
    ".llama3_2_vision.": _TOWERS | {"fusion": [*_TOWERS["fusion"], "language_model.layers.*[38]"]},
    ".llama4.": _TOWERS,
}
# What the builders train unless they are told otherwise.
USUAL = {".llama3_2_vision.": ("encoder", "fusion"), ".llama4.": ("decoder", "fusion")}


def is_vision(builder: str) -> bool:
    return any(family in builder for family in PARTS)


def trained_parts(document: Document, builder: str, adapters: bool) -> list[str]:
    family = next(family for family in PARTS if family in builder)
    patterns = []
    for part, own in PARTS[family].items():
        key, is_usual = f"model.{part}_trainable", part in USUAL[family]
        if not adapters:
            patterns += own if document.flag(key, is_usual) else []
        elif (how := str(document.take(key, "lora" if is_usual else "frozen")).lower()) == "lora":
            patterns += own
        elif how != "frozen":
            raise UserError(f"{key}={how} cannot be honoured: beside adapters, a part is lora or frozen.")
    if not patterns:
        raise UserError("No part of the model is trainable.")
    document.note(
        "model: the encoder is all of transformers' vision_model, and the fusion is its "
        "multi_modal_projector with any cross-attention blocks."
    )
    return patterns


def within(parts: list[str], layers: list[str]) -> list[str]:
    """Return patterns for those layers in those parts. A projector has none, and is taken whole."""
    return [
        pattern
        for part in parts
        for pattern in ([part] if "projector" in part else [f"{part}.*{layer}" for layer in layers])
    ]
