"""An image-text model's processor, without the part for video, which needs torchvision."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor
from transformers.models.auto.processing_auto import processor_class_from_name


def load_processor(name: str, config: Any, files: Sequence[Path], **options: Any) -> Any:
    """Load the processor whose settings are in `files`, with `options` for `from_pretrained`."""
    named = (json.loads(path.read_bytes()).get("processor_class") for path in files)
    kind = next(filter(None, map(processor_class_from_name, filter(None, named))), None)
    kind = kind or PROCESSOR_MAPPING.get(type(config), None)
    if kind is None or "video_processor" not in kind.get_attributes():
        return (kind or AutoProcessor).from_pretrained(name, **options)

    def check(self: Any, part: str, given: Any) -> Any:
        return None if part == "video_processor" else kind.check_argument_for_proper_class(self, part, given)

    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    return lenient.from_pretrained(name, video_processor=False, **options)  # given None, it would load one
