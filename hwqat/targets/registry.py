"""The table of targets. Each is imported only when it is needed, since its libraries may be absent."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from hwqat.errors import UserError, suggestion

if TYPE_CHECKING:
    from hwqat.targets.target import Target

# A model is saved by the first `Store` here that holds its schemes. The rest are formats of `hwqat export`.
TARGETS = {
    "transformers": "hwqat.targets.compressed_tensors.store:CompressedTensors",
    "gguf": "hwqat.targets.gguf.file:GgufFile",
    "torchao": "hwqat.targets.torchao_folder:TorchaoFolder",
    "float": "hwqat.targets.float_folder:FloatFolder",
}


def export_formats() -> list[str]:
    return list(TARGETS)[1:]


def find_target(name: str) -> type[Target]:
    if name not in TARGETS:
        raise UserError(f"There is no format {name}. {suggestion(name, export_formats())}")
    try:
        target: type[Target] = pkgutil.resolve_name(TARGETS[name])
    except ModuleNotFoundError as error:
        raise UserError(
            f"This format needs the {error.name} package: pip install 'hwqat[{name}]'."
        ) from error
    return target
