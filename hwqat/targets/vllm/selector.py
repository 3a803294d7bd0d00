"""Asking vLLM's own code which scheme and which kernel it would give each layer. Neither needs a GPU."""

import importlib
import traceback
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from hwqat.errors import RunError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.targets.vllm.names import FUSED
from hwqat.targets.vllm.simulated_gpu import hide_hardware, on_gpu

PACKAGES = (  # vLLM, and what importing its selector needs beyond hwqat's own dependencies
    *("vllm", "cachetools", "cbor2", "cloudpickle", "einops", "fastapi", "llguidance", "msgspec", "openai"),
    *("orjson", "oss-harmony", "partial-json-parser", "pillow", "prometheus-client", "py-cpuinfo"),
    *("pybase64", "pyzmq", "uvloop", "xgrammar"),
)
CAPABILITIES = 80, 90, 100
EXPERTS, CACHE = "RoutedExperts", "Attention"


@dataclass(frozen=True)
class Layer:
    name: str  # in vLLM
    kind: str  # the name of its class in vLLM, which the selector matches too
    scheme: Scheme | None
    outputs: tuple[int, ...] = ()
    """Of each layer that it joins. For experts, their number and the width between their two products."""
    inputs: int = 0
    """For a cache, the size of a head."""


@dataclass(frozen=True)
class Choice:
    """What vLLM makes of a layer on one GPU."""

    method: str
    kernel: str | None
    refusal: str = ""


Choices = dict[Layer, dict[int, Choice]]
"""For each quantized layer, by the GPU's capability."""


def ask(folder: Path, layers: Sequence[Layer], trust_remote_code: bool) -> Choices:
    """Return the choices for a folder. Raise unless each layer gets the scheme that it is stored in."""
    hide_hardware()
    from vllm.transformers_utils.config import get_config

    config = get_config(str(folder), trust_remote_code)
    stated = getattr(config, "quantization_config", None)
    return {} if stated is None else choose(stated, layers, facts_of(config))


def facts_of(config: Any) -> SimpleNamespace:
    """Return what vLLM's choices read of a transformers config."""
    text = config.get_text_config()
    gated = getattr(text, "mlp_hidden_act", None) != "relu2"
    return SimpleNamespace(
        model_type=text.model_type,
        experts_per_token=getattr(text, "num_experts_per_tok", None) or 1,
        activation="swigluoai" if text.model_type == "gpt_oss" else "silu" if gated else "relu2_no_mul",
    )


def choose(stated: Mapping[str, Any], layers: Sequence[Layer], model: SimpleNamespace) -> Choices:
    """Return the choices under a `quantization_config`, for one GPU that serves the model alone, in bf16."""
    choices: Choices = {}
    for capability in CAPABILITIES:
        with on_gpu(capability, model):
            from vllm.model_executor.layers.quantization.compressed_tensors import (
                compressed_tensors as theirs,
            )

            config = theirs.CompressedTensorsConfig.from_config(deepcopy(dict(stated)))
            config.packed_modules_mapping = FUSED
            alike: dict[Layer, Choice] = {}
            for layer in layers:
                if layer.kind != CACHE:
                    _check_scheme(config, layer, f"sm{capability}")
                if layer.scheme or layer.kind == CACHE:
                    if (form := replace(layer, name="")) not in alike:
                        alike[form] = _choice(config, layer, model, capability)
                    choices.setdefault(layer, {})[capability] = alike[form]
    return choices


def _module(layer: Layer) -> Any:
    return type(layer.kind, (torch.nn.Module,), {})()


def _check_scheme(config: Any, layer: Layer, device: str) -> None:
    try:
        found = config.get_scheme_dict(_module(layer), layer.name)
    except Exception as error:
        raise RunError(f"On {device}, vLLM refuses {layer.name}. {type(error).__name__}: {error}") from error
    if (found and _as_found(found)) != (layer.scheme and _as_stored(layer.scheme)):
        stored = layer.scheme or "float"
        raise RunError(f"On {device}, vLLM does not take {layer.name} for {stored}, as it is stored.")


def _as_found(found: dict[str, Any]) -> tuple[object, ...]:
    weights = found["weights"]
    size = weights.block_structure[1] if weights.block_structure else weights.group_size
    return weights.num_bits, size, weights.symmetric, bool(found["input_activations"])


def _as_stored(scheme: Scheme) -> tuple[object, ...]:
    return scheme.weight_bits, scheme.group_size, scheme.symmetric, grid_of(scheme).rounds_activations


def _choice(config: Any, layer: Layer, model: SimpleNamespace, capability: int) -> Choice:
    try:
        if layer.kind == CACHE:
            return _for_cache(config, layer, model)
        return _for_experts(config, layer, model) if layer.kind == EXPERTS else _for_linear(config, layer)
    except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:  # how it refuses
        cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""
        return Choice("", None, f"{type(error).__name__}: {' '.join(cause.split())}")


def _for_linear(config: Any, layer: Layer) -> Choice:
    module = _module(layer)
    method = config.get_scheme(module, layer.name)
    sizes: dict[str, Any] = {"input_size": layer.inputs, "input_size_per_partition": layer.inputs}
    sizes |= {"output_size": sum(layer.outputs), "output_partition_sizes": list(layer.outputs)}
    with torch.device("meta"):
        method.create_weights(layer=module, params_dtype=torch.bfloat16, weight_loader=None, **sizes)
    (kernel,) = (one for one in vars(method).values() if type(one).__name__.endswith("Kernel"))
    return Choice(type(method).__name__, type(kernel).__name__)


def _for_experts(config: Any, layer: Layer, model: SimpleNamespace) -> Choice:
    from vllm.model_executor.layers.fused_moe import config as mixtures
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        CompressedTensorsMoEMethod,
    )

    module, (count, inner) = _module(layer), layer.outputs
    vars(module).update({f"ckpt_{part}_proj_name": f"{part}_proj" for part in ("gate", "up", "down")})
    module.moe_config = mixtures.FusedMoEConfig(
        **dict.fromkeys(("num_experts", "num_local_experts", "num_logical_experts"), count),
        experts_per_token=model.experts_per_token,
        hidden_dim=layer.inputs,
        intermediate_size=inner,
        activation=MoEActivation.from_str(model.activation),
        device="meta",
        routing_method=mixtures.RoutingMethodType.Renormalize,
        moe_parallel_config=mixtures.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        has_bias=model.model_type == "gpt_oss",
    )
    method = CompressedTensorsMoEMethod.get_moe_method(
        config, module, layer.name.partition(".experts.")[0] + ".experts"
    )
    return Choice(type(method).__name__, method.experts_cls.__name__)


def _for_cache(config: Any, layer: Layer, model: SimpleNamespace) -> Choice:
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as theirs
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    # It imports FlashAttention only if it finds a GPU as it is itself imported.
    importlib.reload(importlib.import_module("vllm.v1.attention.backends.fa_utils"))
    method = theirs.CompressedTensorsKVCacheMethod(config)
    wanted = AttentionSelectorConfig(
        layer.inputs,
        torch.bfloat16,
        "fp8",
        None,
        has_sink=model.model_type == "gpt_oss",
        use_per_head_quant_scales=config.kv_cache_scheme["strategy"] == "attn_head",
    )
    valid, refused = current_platform.get_valid_backends(current_platform.get_device_capability(), wanted)
    if not valid:
        causes = next(causes for one, (_, causes) in refused.items() if one.name == "FLASH_ATTN")
        raise ValueError(f"only FlashAttention takes a scale for each head: {', '.join(causes)}")
    return Choice(type(method).__name__, valid[0].backend.name)
