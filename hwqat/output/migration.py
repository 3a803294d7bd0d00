"""Telling hwqat's files by their content, in a folder without a ledger: release 0.1.0 kept none."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwqat.output.manifest import MANIFEST, measure_file

CHECKPOINT = re.compile(r"step_([1-9]\d*)")
CONFIG_OPENING = b"format_version:"
# What transformers, peft and tokenizers write for a model or an adapter.
WEIGHT_FILES = (
    *("config.json", "generation_config.json", "model.ggml.safetensors", "extra.safetensors"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
)
MODEL_FILES = (
    *(*WEIGHT_FILES, "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
    *("additional_chat_templates/*.jinja", "processor_config.json", "*preprocessor_config.json"),
)
SAVED_FILES = *MODEL_FILES, "README.md", "adapter_config.json", "adapter_model.safetensors"
METRICS = {"step", "loss", "lr", "grad_norm", "tokens", "seconds", "tokens_per_second"}
EDITED: dict[str, int] = {}  # a mark that no file has


def recognise_run(folder: Path) -> dict[str, Any]:
    """The ledger's state for it. That release kept an overwritten run in `replaced/` for a while."""
    marks = _run_files(folder) | (
        _run_files(folder / "replaced") if stored_report(folder / "replaced") else {}
    )
    steps = stored_report(folder).get("speed", {}).get("steps")
    run = _record(folder / "checkpoints" / f"step_{steps}").get("run", {})
    files = {str(path.relative_to(folder)): mark for path, mark in marks.items()}
    return {"files": files, "finished": run if stored_report(folder) else None}


def checkpoint_files(folder: Path) -> dict[str, None]:
    found = (path for one in _checkpoints(folder / "checkpoints") for path in _listed(one))
    return dict.fromkeys(str(path.relative_to(folder)) for path in found)


def stored_report(folder: Path) -> dict[str, Any]:
    """Empty unless the folder's `report.json` is hwqat's."""
    report = stored_object(folder / "report.json")
    return report if {"format_version", "recipe", "backend", "plan"} <= report.keys() else {}


def is_report_page(path: Path) -> bool:
    return b"<title>hwqat " in _opening(path)


def _run_files(folder: Path) -> dict[Path, dict[str, int] | None]:
    report, config, metrics = stored_report(folder), folder / "config.yaml", folder / "metrics.jsonl"
    checkpoints = [*_checkpoints(folder / "checkpoints"), *_checkpoints(folder)]
    records = [record for record in map(_record, checkpoints) if record]
    whole = [path for one in (*checkpoints, folder / ".baseline") for path in _listed(one)]
    texts = [folder / "report.json"] if report else []
    texts += filter(is_report_page, [folder / "report.html"])
    with suppress(ValueError, AttributeError):
        texts += [metrics] if json.loads(_opening(metrics).partition(b"\n")[0]).keys() >= METRICS else []
    marks: dict[Path, dict[str, int] | None] = {}
    if (opening := _opening(config)).startswith(CONFIG_OPENING):
        if not (texts or whole):  # a copy that was made to start from
            return {config: EDITED}
        texts += [config]
        whole += folder.glob("tensorboard/events.out.tfevents.*") if b"loggers: []" not in opening else ()
        whole += folder.glob("profile/trace_*.json") if b"enabled: true" in opening else ()
    if records:  # so one whose manifest is cut short is this run's too
        cut = (one for one in checkpoints if (one / MANIFEST).is_file() and not stored_object(one / MANIFEST))
        whole += (
            path for one in cut for name in (MANIFEST, ".metadata", "*.distcp") for path in one.glob(name)
        )
    # The report was written last, so whatever is newer has been edited.
    ended = (folder / "report.json").stat().st_mtime if "model" in report else float("inf")
    has_ended = any(record["progress"]["step"] == record["run"]["steps"] for record in records)
    if "model" in report or has_ended or (opening and "hwqat" in stored_object(folder / "model/config.json")):
        results = "model", *["adapter"] * (b"\nlora:\n" in opening)
        saved = [path for one in results for name in SAVED_FILES for path in folder.glob(f"{one}/{name}")]
        unread = {path for path in saved if path.suffix == ".safetensors" and path.stat().st_mtime <= ended}
        whole += unread
        texts += [path for path in saved if path not in unread]
    marks |= {path: EDITED if path.stat().st_mtime > ended else measure_file(path) for path in texts}
    return marks | dict.fromkeys(whole)


def _checkpoints(folder: Path) -> list[Path]:
    return [path for path in folder.glob("step_*") if CHECKPOINT.fullmatch(path.name)]


def _listed(folder: Path) -> list[Path]:
    """A manifest of ours, and the files that it names."""
    manifest = stored_object(folder / MANIFEST)
    if not {"format_version", "record", "files"} <= manifest.keys():
        return []
    return [path for path in folder.iterdir() if path.name == MANIFEST or path.name in manifest["files"]]


def _record(checkpoint: Path) -> dict[str, Any]:
    record = stored_object(checkpoint / MANIFEST).get("record")
    return record if isinstance(record, dict) and {"progress", "run"} <= record.keys() else {}


def stored_object(path: Path) -> dict[str, Any]:
    """Empty if the file is absent, or holds no JSON object."""
    with suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def _opening(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 16)
    return b""
