"""The table of targets. Each is imported only when it is needed, since its libraries may be absent."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hwqat.config.runtime_names import runtime_named
from hwqat.errors import UserError, suggestion

if TYPE_CHECKING:
    from hwqat.targets.target import Target

SERVED = "served-experts"
# A model is saved by the first `Store` here that holds its schemes.
TARGETS = {
    "transformers": "hwqat.targets.compressed_tensors.store:CompressedTensors",
    "ggml": "hwqat.targets.gguf.store:GgmlStore",
    "mlx": "hwqat.targets.mlx.folder:MlxFolder",
    "gguf": "hwqat.targets.gguf.file:GgufFile",
    "vllm": "hwqat.targets.vllm.folder:VllmFolder",
    "torchao": "hwqat.targets.torchao_folder:TorchaoFolder",
    "float": "hwqat.targets.float_folder:FloatFolder",
    "executorch": "hwqat.targets.executorch.file:PteFile",
    SERVED: "hwqat.targets.compressed_tensors.served:ServedExperts",
}
ONLY_STORES = "transformers", "ggml", SERVED


@dataclass(frozen=True)
class Runtime:
    """A value of the `target` key."""

    format: str
    files: tuple[str, ...]
    """What the run leaves for it. The first holds the model."""
    defaults: Mapping[str, object]
    """Settings that replace the defaults of a recipe that quantizes."""
    for_towers: tuple[str, ...] = ()
    """What it may leave besides, for a model that has towers."""
    for_experts: str | None = None
    """The store of a model whose experts the usual one would give another scheme. No other run gets it."""


RUNTIMES = {
    "llama.cpp": Runtime("gguf", ("model.gguf", "Modelfile"), {"quant.scheme": "q4_k_m"}, ("mmproj.gguf",)),
    "vllm": Runtime("vllm", ("vllm",), {"quant.scheme": "w4a16"}, for_experts=SERVED),
    "mlx": Runtime("mlx", ("mlx",), {"quant.scheme": "mlx4"}),
    "executorch": Runtime(
        "executorch",
        ("model.pte",),
        {"quant.scheme": "w4a8", "quant.positive_scales": True, "quant.embedding": "int8"},
    ),
}


def export_formats() -> list[str]:
    return [name for name in TARGETS if name not in ONLY_STORES]


def format_named(written: str) -> str:
    """Return the key in `TARGETS` for a format, or for any of its runtime's usual names."""
    name = runtime_named(written) or written.lower()
    if (name := RUNTIMES[name].format if name in RUNTIMES else name) not in TARGETS:
        raise UserError(f"There is no format {written}. {suggestion(name, {*export_formats(), *RUNTIMES})}")
    return name


def find_target(name: str) -> type[Target]:
    name = format_named(name)
    try:
        target: type[Target] = pkgutil.resolve_name(TARGETS[name])
    except ModuleNotFoundError as error:
        remedy = f"pip install 'hwqat[{name}]'"
        raise UserError(f"This format needs the {error.name} package: {remedy}.") from error
    return target
