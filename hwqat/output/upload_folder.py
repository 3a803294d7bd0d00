"""`publish/`: links to each size's files for its runtime, under names that tell them apart, and a card."""

from collections.abc import Mapping
from pathlib import Path

from hwqat.output.atomic import files_in, link
from hwqat.output.card import THIS_FOLDER, model_card, runtime_of
from hwqat.output.names import CARD, LICENCES
from hwqat.output.report import Report, Results


def write_upload_folder(folder: Path, report: Report, runs: Mapping[Path, Results]) -> None:
    """Fill a new folder from finished runs, which go by the folders that now hold their files."""
    name = next(one.description.origin.name for one in runs.values() if one.description)
    files: dict[str, Results] = {}
    folder.mkdir()
    for root, run in runs.items():
        source = root / (Path(run.target.path).name if run.target else "model")
        size = root.name if report.sizes else None
        if source.is_dir():
            files[own := size or THIS_FOLDER] = run
            links = {
                f"{own}/{file.relative_to(source)}": file for file in files_in(source) if file.name != CARD
            }
        else:
            stem = "-".join(filter(None, (name, size, run.description.label if run.description else None)))
            files[stem + source.suffix] = run
            links = _links_to_file(root, source, stem)
            _write_modelfile(root / "Modelfile", folder / f"{stem}.Modelfile", links)
        licences = (
            file for file in (root / "model").iterdir() if any(map(Path(file.name.lower()).match, LICENCES))
        )
        for place, file in ({file.name: file for file in licences} | links).items():
            if not (folder / place).exists():
                link(file, folder / place)
    runtime = run.target.name if run.target else runtime_of(source)
    card = model_card(report, files, runtime, has_projector=(root / "mmproj.gguf").is_file())
    (folder / CARD).write_text(card, encoding="utf-8")


def _links_to_file(root: Path, source: Path, stem: str) -> dict[str, Path]:
    """Return a runtime's file and what it needs beside it, by their new names."""
    links = {stem + source.suffix: source, f"mmproj-{stem}.gguf": root / "mmproj.gguf"}
    if source.suffix == ".pte":
        links["tokenizer.json"] = root / "model/tokenizer.json"
    return {name: file for name, file in links.items() if file.is_file()}


def _write_modelfile(source: Path, destination: Path, links: Mapping[str, Path]) -> None:
    """Write any Modelfile again, for the new names, and without the checksum that heads it."""
    if source.is_file():
        renamed = {
            f"FROM ./{file.name}\n".encode(): f"FROM ./{name}\n".encode() for name, file in links.items()
        }
        lines = source.read_bytes().splitlines(keepends=True)
        kept = (line for line in lines if not line.startswith(b"# ollama create "))
        destination.write_bytes(b"".join(renamed.get(line, line) for line in kept))
