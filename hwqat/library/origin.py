"""What a live model's files say of it, where a trainer has changed that in passing or never read it."""

import copy
from pathlib import Path
from typing import Any

from hwqat.errors import UserError
from hwqat.models.spec import ModelSpec
from hwqat.output.names import LICENCES
from hwqat.plan_log import PlanLog
from hwqat.sources import side_files
from hwqat.sources.files import PROCESSOR_FILES
from hwqat.sources.location import Location
from hwqat.sources.origin import read_origin
from hwqat.sources.tokenizer import as_published, load_tokenizer


class _WithFiles(ModelSpec):
    carried_files: dict[str, Path] = {}


def as_loaded(spec: ModelSpec, tokenizer: Any, log: PlanLog) -> tuple[ModelSpec, Any]:
    """Return the model with its side files and its cache on, and the tokenizer as it was published."""
    config = copy.deepcopy(spec.config)
    for one in config, config.get_text_config():
        if getattr(one, "use_cache", None) is False:  # Trainer turns it off, which slows all generation
            one.use_cache = True
    whole = _WithFiles(spec.name, config, spec.trust_remote_code)
    if at := Location.at_hand(spec.name, "config.json"):
        patterns = *LICENCES, *(PROCESSOR_FILES if spec.structure.towers else ())
        whole.carried_files = side_files.matching(
            at, side_files.file_names(at), patterns
        ) | side_files.own_code(at)
        whole.origin = read_origin(at, None if at.name == spec.name else spec.name).finetuned()
    if tokenizer is None:
        return whole, None
    if not (at := Location.at_hand(getattr(tokenizer, "name_or_path", ""), "tokenizer_config.json")):
        return whole, copy.deepcopy(tokenizer)
    try:
        published = load_tokenizer(at, type(tokenizer).__module__.startswith("transformers_modules"))
    except UserError as error:
        log.note(f"The tokenizer is saved as it is now. {error}")
        return whole, copy.deepcopy(tokenizer)
    saved, changed = as_published(tokenizer, published)
    if changed:
        log.note(f"The tokenizer is saved with the {', '.join(changed)} that its own files give.")
    return whole, saved
