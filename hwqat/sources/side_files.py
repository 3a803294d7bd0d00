"""What each file beside a model's weights is for: written anew, carried into a result, or left out."""

import json
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import constants, list_repo_files
from huggingface_hub.errors import HfHubHTTPError
from transformers.dynamic_module_utils import get_relative_imports

from hwqat.output.model_files import MODEL_FILES
from hwqat.sources.files import FORMS, LEGACY_TEMPLATE, PROCESSOR_FILES, weight_files
from hwqat.sources.generation_settings import listed
from hwqat.sources.location import Location
from hwqat.sources.reading import reading

# Other forms of the tokenizer, which some runtimes prefer.
VOCABULARIES = "tokenizer.model*", "spiece.model", "tekken.json", "*.tiktoken", "vocab.*", "merges.txt"
NAMING_CODE = "config.json", "tokenizer_config.json", *PROCESSOR_FILES
REWRITTEN = (
    *(name.partition("/")[0] for name in MODEL_FILES if "processor" not in name),
    *(f"{name}{ending}" for name in FORMS for ending in ("", ".index.json")),
    *(LEGACY_TEMPLATE, "adapter_config.json", "adapter_model.*"),
)


def file_names(at: Location) -> list[str]:
    """Return the names at the top of a folder or a hub repository. Offline, those in the hub's cache."""
    if not (at.is_folder or constants.HF_HUB_OFFLINE):
        with suppress(HfHubHTTPError, OSError):  # a mirror need not list a commit's files
            paths = list_repo_files(at.name, revision=at.revision and at.revision.resolved)
            return sorted({path.partition("/")[0] for path in paths if not path.startswith(".")})
    config = None if at.is_folder else at.file("config.json") or at.file("adapter_config.json")
    return sorted(name for name in os.listdir(config.parent if config else at.name) if name[0] != ".")


def matching(at: Location, names: list[str], patterns: tuple[str, ...]) -> dict[str, Path]:
    found = (name for name in names if any(fnmatch(name.lower(), pattern) for pattern in patterns))
    return {name: file for name in found if (file := at.file(name)) and file.is_file()}


def own_code(at: Location) -> dict[str, Path]:
    """Return the Python files that an `auto_map` names, and those that they import. None is run."""
    modules: list[str] = []
    for file in filter(None, map(at.file, NAMING_CODE)):
        with reading(file.name, at.name):
            named = json.loads(file.read_bytes() or "{}").get("auto_map", {})
        classes = (
            one for entry in (named.values() if isinstance(named, dict) else named) for one in listed(entry)
        )
        modules += [one.rpartition(".")[0] for one in classes if one and "--" not in one]  # else on the hub
    found: dict[str, Path] = {}
    while modules:
        name = f"{(module := modules.pop())}.py"
        if module.isidentifier() and name not in found and (path := at.file(name)):
            found[name] = path
            modules += get_relative_imports(path)
    return found


def left_out(at: Location, names: list[str], carried: dict[str, Path]) -> list[str]:
    """Return those of the `names` that a result has in no form."""
    weights = {path.name for path in weight_files(Path(at.name))} if at.is_folder else set()
    rest = (name for name in names if name not in carried and name not in weights and name != "__pycache__")
    return [name for name in rest if not any(fnmatch(name, pattern) for pattern in REWRITTEN)]
