"""From what the libraries raise as they read a model, to its cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors as hub

from hwqat.errors import UserError, is_machine_failure

_UNREACHED = (
    "it is no folder and not in the hub's cache, and the hub cannot be reached. "
    "Connect and unset HF_HUB_OFFLINE, or give a folder that holds the model."
)
_HUB_CAUSES: dict[type[BaseException], str] = {  # a subclass comes before its parent
    hub.GatedRepoError: "it is gated. Ask for access at https://huggingface.co/{name}, "
    "then log in with `hf auth login` or set HF_TOKEN.",
    hub.RepositoryNotFoundError: "it is no folder, and the hub has no such model. Check the name. "
    "If it is private, log in with `hf auth login` or set HF_TOKEN.",
    hub.RevisionNotFoundError: "the hub has no such revision of it. Give a branch, a tag or a commit.",
    hub.RevisionResolutionError: _UNREACHED,
    hub.LocalEntryNotFoundError: _UNREACHED,
}
_KNOWN_WORDS = {
    "trust_remote_code": "it needs to run Python code of its own. If you trust it, set "
    "trust_remote_code=true.",
    "Unrecognized configuration class": "it is not a causal language model.",
    "Weights only load failed": "its .bin file holds more than tensors, and hwqat never unpickles code.",
}


@contextmanager
def reading(part: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the libraries raise a dozen types for a damaged or foreign folder
        if is_machine_failure(error):
            raise
        raise UserError(f"Cannot read the {part} of {name}: {_cause(error, name)}") from error


def _cause(error: Exception, name: str) -> str:
    for kind, cause in _HUB_CAUSES.items():
        if isinstance(error, kind) or isinstance(error.__cause__, kind):  # transformers wraps the hub's
            return cause.format(name=name)
    known = next((cause for words, cause in _KNOWN_WORDS.items() if words in str(error)), None)
    lines = [line.strip() for line in str(error).strip().splitlines()] or [repr(error)]
    ends = (count for count, line in enumerate(lines[:6], 1) if line.endswith("."))
    return known or " ".join(lines[: next(ends, 1 + lines[0].endswith(":"))])
