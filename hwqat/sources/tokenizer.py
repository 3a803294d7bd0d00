"""Loading a tokenizer as its own files define it, and saving it without what was done to it in passing."""

import copy
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend

from hwqat.data.encoding import opening_tokens
from hwqat.errors import UserError
from hwqat.models.spec import quiet
from hwqat.sources.location import Location
from hwqat.sources.reading import reading

MODEL_OPTIONS = "byte_fallback", "ignore_merges", "dropout"
# transformers turns a call's truncation and padding into these, once it has been saved with them.
CALL_OPTIONS = "max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"
TRAINING_OPTIONS = "padding_side", "truncation_side", "model_max_length"


def load_tokenizer(at: Location, trust_remote_code: bool) -> Any:
    """Return the tokenizer, which splits text as its `tokenizer.json` does.

    transformers' class for a family takes only the vocabulary from that file, and brings its own steps.
    """
    commit = at.revision and at.revision.resolved  # or transformers would list the files of the branch
    with reading("tokenizer", at.name), quiet():
        # mistral-common's tokenizer, which is taken wherever it is installed, has few of the usual methods.
        tokenizer = AutoTokenizer.from_pretrained(
            at.name, revision=commit, trust_remote_code=trust_remote_code, mistral_format=False
        )
        if _has_own_steps(tokenizer) and (file := at.file("tokenizer.json")):
            published = Tokenizer.from_file(str(file))
            if _steps(published) != _steps(tokenizer.backend_tokenizer):
                tokenizer = _with_steps(tokenizer, published)
    # Given only a config.json, transformers makes up a tokenizer of nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{at.name} has no tokenizer. Copy tokenizer.json or tokenizer.model into it.")
    return tokenizer


def as_published(tokenizer: Any, published: Any) -> tuple[Any, list[str]]:
    """Return a trainer's tokenizer with the source's steps and options, and the names of those that differed.

    It keeps its own tokens and chat template, which are changed on purpose.
    """
    own = copy.deepcopy(tokenizer)
    changed = [name for name in TRAINING_OPTIONS if getattr(own, name) != getattr(published, name)]
    for name in changed:
        setattr(own, name, getattr(published, name))
    if _has_own_steps(own) and type(published) is TokenizersBackend:
        own, changed = _with_steps(own, published.backend_tokenizer), [*changed, "way of splitting text"]
    if isinstance(own, TokenizersBackend) and appends_eos(own) and not appends_eos(published):
        own.backend_tokenizer.post_processor = published.backend_tokenizer.post_processor
        changed.append("add_eos_token")
    return own, changed


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Write a tokenizer that neither cuts nor pads unasked, and that transformers 4 reads alike."""
    if isinstance(tokenizer, TokenizersBackend):
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    with quiet():
        tokenizer.save_pretrained(folder)
    entries = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    entries = {key: one for key, one in entries.items() if not _is_incidental(key)}
    if entries.get("tokenizer_class") == "TokenizersBackend":
        entries["tokenizer_class"] = "PreTrainedTokenizerFast"
    elif tokenizer.bos_token_id is not None:  # there, a family's class goes by these and not by the file
        entries |= {"add_bos_token": prepends_bos(tokenizer), "add_eos_token": appends_eos(tokenizer)}
    if isinstance(entries.get("extra_special_tokens"), list):  # it was a mapping, and a list crashes them
        entries["additional_special_tokens"] = entries.pop("extra_special_tokens")
    file.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")


def prepends_bos(tokenizer: Any) -> bool:
    return opening_tokens(tokenizer)[:1] == [tokenizer.bos_token_id]


def appends_eos(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][-1:] == [tokenizer.eos_token_id])


def cuts_or_pads(at: Location) -> bool:
    """Return whether `tokenizer.json` was saved with the truncation or the padding of its last call."""
    file = at.file("tokenizer.json")
    entries = json.loads(file.read_bytes()) if file else {}
    return bool(entries.get("truncation") or entries.get("padding"))


def _is_incidental(key: str) -> bool:
    return key in (*CALL_OPTIONS, "is_local", "local_files_only") or key.endswith(("_file", "name_or_path"))


def _has_own_steps(tokenizer: Any) -> bool:
    kind = type(tokenizer)
    return issubclass(kind, TokenizersBackend) and kind.__module__.startswith("transformers.models.")


def _steps(backend: Any) -> list[Any]:
    """Return all that decides how text is split, but for the vocabulary."""

    def stated(step: Any) -> Any:
        return json.loads(step.__getstate__(), object_hook=lambda one: one | {"trim_offsets": None})

    steps = [stated(one) for one in (backend.normalizer, backend.pre_tokenizer) if one is not None]
    steps = [one for one in steps if one.get("normalizers", True)]
    return [*steps, type(backend.model), *(getattr(backend.model, name, None) for name in MODEL_OPTIONS)]


def _with_steps(tokenizer: Any, published: Any) -> Any:
    """Return the tokenizer in the plain class, with the steps of the backend `published`."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    for name in "model", "normalizer", "pre_tokenizer", "decoder":
        setattr(backend, name, getattr(published, name))
    stale = "vocab", "merges", "added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space"
    options = {key: one for key, one in tokenizer.init_kwargs.items() if key not in stale}
    options |= {name: getattr(tokenizer, name) for name in (*TRAINING_OPTIONS, "model_input_names")}
    options |= tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}
    return TokenizersBackend(**options | {"tokenizer_object": backend})
