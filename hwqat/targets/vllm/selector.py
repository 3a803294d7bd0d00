"""Asking vLLM's own config parser and scheme selector about a folder. Neither needs a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from hwqat.errors import RunError
from hwqat.grids.scheme import Scheme
from hwqat.targets.vllm.names import FUSED

PACKAGES = (  # vLLM, and what importing its selector needs beyond hwqat's own dependencies
    *("vllm", "cachetools", "cbor2", "cloudpickle", "einops", "fastapi", "llguidance", "msgspec", "openai"),
    *("orjson", "oss-harmony", "partial-json-parser", "pillow", "prometheus-client", "py-cpuinfo"),
    *("pybase64", "pyzmq", "uvloop", "xgrammar"),
)
CAPABILITIES = 8, 9, 10


@dataclass(frozen=True)
class Layer:
    name: str  # in vLLM
    kind: str  # the name of its class in vLLM, which the selector matches too
    scheme: Scheme | None


def ask(folder: Path, layers: Sequence[Layer], trust_remote_code: bool) -> set[str]:
    """Raise unless each layer gets the scheme that it is stored in. Return the classes that vLLM picked."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as theirs
    from vllm.platforms.interface import DeviceCapability
    from vllm.transformers_utils.config import get_config

    stated = getattr(get_config(str(folder), trust_remote_code), "quantization_config", None)
    if stated is None:
        return set()
    config = theirs.CompressedTensorsConfig.from_config(stated)
    config.packed_modules_mapping = FUSED
    # As they are made, some schemes look at the engine's dtype, and FP4's pick a kernel on the GPU.
    engine = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.bfloat16))
    picked = set()
    with (
        mock.patch.object(type(theirs.current_platform), "get_device_capability") as capability,
        mock.patch("vllm.config.vllm._current_vllm_config", engine),
        mock.patch(f"{theirs.CompressedTensorsW4A4Fp4.__module__}.init_nvfp4_linear_kernel"),
        mock.patch(f"{theirs.CompressedTensorsW4A4Mxfp4.__module__}.init_mxfp4_linear_kernel"),
    ):
        for major in CAPABILITIES:
            capability.return_value = DeviceCapability(major, 0)
            picked |= {_pick(config, layer, f"sm{major}0") for layer in layers}
    return picked - {""}


def _pick(config: Any, layer: Layer, device: str) -> str:
    module = type(layer.kind, (torch.nn.Module,), {})()
    try:
        found, picked = config.get_scheme_dict(module, layer.name), config.get_scheme(module, layer.name)
    except Exception as error:
        raise RunError(f"On {device}, vLLM refuses {layer.name}. {type(error).__name__}: {error}") from error
    if (found and _as_found(found)) != (layer.scheme and _as_stored(layer.scheme)):
        stored = layer.scheme or "float"
        raise RunError(f"On {device}, vLLM does not take {layer.name} for {stored}, as it is stored.")
    return type(picked).__name__ if picked else ""


def _as_found(found: dict[str, Any]) -> tuple[object, ...]:
    weights = found["weights"]
    return weights.num_bits, weights.group_size, weights.symmetric, bool(found["input_activations"])


def _as_stored(scheme: Scheme) -> tuple[object, ...]:
    return scheme.weight_bits, scheme.group_size, scheme.symmetric, bool(scheme.activations)
