"""Making a ledger for a folder that has none, as earlier releases left theirs, or only a damaged one."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from hwqat.output.atomic import files_in
from hwqat.output.manifest import MANIFEST, listed_files, measure_file, stored_object
from hwqat.output.model_files import MODEL_FILES
from hwqat.output.names import LOGS, PUBLISH, RESULTS

OLD_STAGES = ".baseline", ".calibrated"
OLD_LIST = ".hwqat-files.json"
EDITED: dict[str, int] = {}  # a mark that no file has
SAVED_FILES = *MODEL_FILES, "README.md", "adapter_config.json", "adapter_model.safetensors"
# Release 0.1.0's other files, and some words at the start of each.
OPENINGS = {
    "config.yaml": b"format_version:",
    "report.json": b'"format_version": 1,\n  "recipe"',
    "report.html": b"<title>hwqat ",
    "metrics.jsonl": b'"tokens_per_second": ',
}


def state_without_ledger(folder: Path, had_one: bool) -> dict[str, Any]:
    """Return the ledger's state, from an export's list of files or else from what the files hold.

    If the folder `had_one`, all under a run's names may be hwqat's. What nothing proves counts as edited, so
    that it is kept when a run replaces it.
    """
    names = (*RESULTS, *LOGS, ".stages", ".displaced", ".result") if had_one else ()
    likely = {str(path.relative_to(folder)): EDITED for name in names for path in files_in(folder / name)}
    state = _proven_state(folder)
    return state | {"files": likely | state["files"]}


def _proven_state(folder: Path) -> dict[str, Any]:
    if exported := stored_object(folder / OLD_LIST).get("files"):
        return {"files": exported | {OLD_LIST: None}}
    texts = [folder / name for name, words in OPENINGS.items() if words in _opening(folder / name)]
    whole = [path for one in folder.glob("checkpoints/step_*") for path in listed_files(one)]
    whole += (
        path for name in (".stages/*", *OLD_STAGES) for one in folder.glob(name) for path in listed_files(one)
    )
    config = _opening(folder / "config.yaml") if folder / "config.yaml" in texts else b""
    if config and not (texts[1:] or whole):  # a copy that was made to start from
        return {"files": {"config.yaml": EDITED}}
    if config:
        whole += folder.glob("tensorboard/events.out.tfevents.*") if b"loggers: []" not in config else ()
        whole += folder.glob("profile/trace_*.json") if b"enabled: true" in config else ()
        results = ("model", "adapter") if b"\nlora:\n" in config else ("model",)
        texts += (path for one in results for name in SAVED_FILES for path in folder.glob(f"{one}/{name}"))
    # The report was written last, so whatever is newer has been edited.
    report = stored_object(folder / "report.json") if folder / "report.json" in texts else {}
    if "published" in report:
        texts += (path for name in SAVED_FILES for path in folder.glob(f"{PUBLISH}/{name}"))
    ended = (folder / "report.json").stat().st_mtime if "model" in report else float("inf")
    marks = {path: EDITED if path.stat().st_mtime > ended else measure_file(path) for path in texts}
    files = {str(path.relative_to(folder)): mark for path, mark in (marks | dict.fromkeys(whole)).items()}
    last = stored_object(folder / f"checkpoints/step_{report.get('speed', {}).get('steps')}" / MANIFEST)
    return {"files": files, "finished": last.get("record", {}).get("run", {}) if report else None}


def _opening(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 16)
    return b""
