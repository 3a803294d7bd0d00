"""A model card for the hub. It names no path of the user's, and holds nothing of their data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hwqat.output.falls import falls, has_fallen, in_words
from hwqat.output.manifest import stored_object
from hwqat.output.pages import render
from hwqat.output.report import Origin, Report, Results
from hwqat.output.tables import results_table

LIBRARIES = {"llama.cpp": "gguf"}
TAGS = {"llama.cpp": ["gguf", "llama.cpp", "ollama"], "transformers": [], "hwqat": []}
OPENED_BY = {"transformers": "transformers", "mlx": "mlx", "served-experts": "vllm"}  # by the folder's format
THIS_FOLDER = "."


def model_card(
    report: Report, files: Mapping[str, Results], runtime: str, has_projector: bool = False
) -> str:
    """Return the card of a folder that holds those results for one runtime, by their names in it."""
    first = next(iter(files.values()))
    description = next(filter(None, (one.description for one in files.values())))
    origin, is_quantized = description.origin, bool(first.quantized_share)
    sound = [name for name, one in files.items() if not falls(one.changes or ())]
    headings, *rows = results_table(files, with_tasks=True)
    return render(
        "model_card.md",
        metadata=yaml.safe_dump(
            _metadata(origin, runtime, is_quantized), sort_keys=False, allow_unicode=True
        ),
        report=report,
        origin=origin,
        description=description,
        files=files,
        first=first,
        runtime=runtime,
        is_quantized=is_quantized,
        is_mixed=any(one.estimates for one in files.values()),
        headings=headings,
        rows=rows,
        example=(sound or list(files))[len(sound) // 2],
        context=first.target and first.target.serve_context,
        here=THIS_FOLDER,
        has_projector=has_projector,
        has_fallen=has_fallen,
        in_words=in_words,
    )


def _metadata(origin: Origin, runtime: str, is_quantized: bool) -> dict[str, Any]:
    entries = origin.model_dump(exclude_none=True, exclude={"name", "is_finetuned"})
    if origin.base_model:
        entries["base_model_relation"] = "finetune" if origin.is_finetuned else "quantized"
    tags = ["hwqat", *TAGS.get(runtime, [runtime]), *["quantized"] * is_quantized]
    return {
        "model_name": origin.name,
        **entries,
        "library_name": LIBRARIES.get(runtime, runtime),
        "tags": tags,
    }


def runtime_of(folder: Path) -> str:
    """Return what opens a run's `model/` folder."""
    target = stored_object(folder / "config.json").get("hwqat", {}).get("target", "transformers")
    return OPENED_BY.get(target, "hwqat")
