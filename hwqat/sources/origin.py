"""A model's name, licence and base model, as its card tells them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from hwqat.output.names import CARD
from hwqat.output.report import FINETUNED, Origin
from hwqat.sources.generation_settings import listed
from hwqat.sources.location import HUB_NAME, Location

LONGEST_NAME = 96  # as on the hub


def read_origin(at: Location, hub_name: str | None) -> Origin:
    """Return a model's origin. Without a `hub_name` it has a base model only if hwqat wrote its card.

    Any other card in a folder may be a download's, whose `base_model` is that of the downloaded model.
    """
    card = _metadata(at.file(CARD))
    texts = {key: value for key, value in card.items() if isinstance(value, str)}
    known: dict[str, Any] = {
        key: texts[key] for key in ("license", "license_name", "license_link", "pipeline_tag") if key in texts
    }
    known["language"] = [one for one in listed(card.get("language")) if isinstance(one, str)] or None
    if hub_name:
        return Origin(name=_file_name(hub_name.rpartition("/")[2]), base_model=hub_name, **known)
    folder = Path(at.name).resolve()
    name = folder.parent.name if folder.name == "model" else folder.name
    if "hwqat" not in listed(card.get("tags")):
        return Origin(name=_file_name(name), **known)
    base = texts["base_model"] if HUB_NAME.fullmatch(texts.get("base_model", "")) else None
    origin = Origin(
        name=_file_name(texts.get("model_name") or Path(base or name).name), base_model=base, **known
    )
    is_finetuned = card.get("base_model_relation") != "quantized" if base else origin.name.endswith(FINETUNED)
    return origin.finetuned() if is_finetuned else origin


def _metadata(card: Path | None) -> dict[str, Any]:
    """Return the card's metadata, or none if it cannot be read. The plan then says that it has no licence."""
    with suppress(ValueError, yaml.YAMLError):
        return (card and metadata_load(card)) or {}
    return {}


def _file_name(name: str) -> str:
    """Return the name in letters that are plain in a shell command, a link and Ollama alike."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:LONGEST_NAME].strip("-._") or "model"
