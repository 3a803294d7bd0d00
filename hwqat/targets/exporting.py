"""The steps that every export takes: refuse early, write aside, read back, then put in place."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from hwqat.errors import RunError, UserError
from hwqat.models.source import ModelSource
from hwqat.models.weights import Contents
from hwqat.targets.destination import check_destination, staging
from hwqat.terminal import say


class Format(Protocol):
    """Made from a source, which it refuses if it cannot hold it, before any weight is read."""

    notes: list[str]

    def write(self, contents: Contents, path: Path) -> None: ...

    def differences(self, contents: Contents, path: Path) -> list[str]:
        """What the format's own library reads back otherwise than it is in `contents`."""


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    notes: list[str]


def export(
    model: str, format_name: str, output: Path, overwrite: bool = False, trust_remote_code: bool = False
) -> Exported:
    source, output = ModelSource(model, trust_remote_code), output.expanduser()
    if source.schemes and source.adapter:
        raise UserError(
            f"{model} is an adapter for the quantized {source.name}, and merging it would move the weights "
            "off their grid. Export the model/ folder of the run that made it."
        )
    check_destination(output, source, format_name == "gguf", overwrite)
    chosen = _format(format_name, source)
    source.tokenizer  # noqa: B018  # a missing one shows before the weights are read
    with staging(output) as path:
        say(f"Exporting {source}")
        contents = Contents.of(source)
        chosen.write(contents, path)
        say("Reading it back")
        if differences := chosen.differences(contents, path):
            raise RunError(f"The export does not read back as it was written: {differences[0]} differs.")
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    return Exported(output, size, chosen.notes)


def _format(name: str, source: ModelSource) -> Format:
    if name == "gguf":
        if not find_spec("gguf"):
            raise UserError("This format needs the gguf package: pip install 'hwqat[gguf]'.")
        from hwqat.targets.gguf.file import GgufFile

        return GgufFile(source)
    if name == "torchao":
        from hwqat.targets.torchao_folder import TorchaoFolder

        return TorchaoFolder(source)
    from hwqat.targets.float_folder import FloatFolder

    return FloatFolder(source)
