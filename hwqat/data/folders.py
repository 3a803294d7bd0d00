"""Which files of a folder hold rows, and of which split."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from hwqat.data.file_formats import SUFFIXES, suffix_of
from hwqat.data.outputs import without_outputs

# The words by which `datasets` tells a file's split.
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}.*")
TRAINING_SPLIT = re.compile(r"(^|[-._ /])train(ing)?([-._ \d]|of)*(/|(\.[a-z2]+){1,2}$)")
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.md|\.txt)?|(config|dataset_infos?)\.json", re.IGNORECASE)


def files_under(folder: Path) -> list[Path]:
    """Return a folder's files, but for those in hidden folders and those that a link leads to again."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not re.fullmatch(r"\..*|__MACOSX|__pycache__", name))
        files += [Path(parent, name) for name in names]
    return sorted(files, key=str)


def data_files(files: Iterable[Path], source: Path) -> list[Path]:
    """Return those files of a `source` folder or pattern that hold data."""
    wanted = (file for file in files if suffix_of(file) in SUFFIXES and not file.name.startswith("."))
    return without_outputs((file for file in wanted if not ABOUT_THE_DATA.fullmatch(file.name)), source)


def splits_of(folder: Path, subset: str | None) -> dict[str, list[Path]]:
    """Return each split's files. Those named for none are training data, unless the rest is plainly split."""
    card = folder / "README.md"
    if subset or (card.is_file() and re.match(rb"---.*?\nconfigs:.*?\n---", card.read_bytes(), re.DOTALL)):
        from datasets import load_dataset_builder

        listed = load_dataset_builder(str(folder), subset).config.data_files
        return {str(split): without_outputs(map(Path, files), folder) for split, files in listed.items()}
    splits: dict[str, list[Path]] = {}
    for file in data_files(files_under(folder), folder):
        splits.setdefault(_split_of(file.relative_to(folder).as_posix()), []).append(file)
    unnamed = splits.pop("", [])
    names = (file.relative_to(folder).as_posix() for file in splits.get("train", ()))
    if unnamed and not (len(splits) > 1 and any(map(TRAINING_SPLIT.search, names))):
        splits["train"] = sorted(splits.get("train", []) + unnamed, key=str)
    return splits


def _split_of(name: str) -> str:
    if shard := SHARD.fullmatch(name):
        return shard[1]
    for part in name.split("/"):
        for split, words in SPLIT_WORDS.items():
            if re.search(rf"(^|[-._ \d])({words})($|[-._ \d])", part):
                return split
    return ""
