"""Models that another tool quantized: those that can be read as floats, and the remedy for the rest."""

import copy
import re
from typing import Any

from compressed_tensors.utils import get_direct_state_dict

NAMES = {"fp8": "FP8", "mxfp4": "MXFP4", "compressed-tensors": "compressed-tensors"}
# What such a model holds for rounding its activations and its cache, which the float model does not do.
ACTIVATION_SCALES = re.compile(r"\.(input|output|activation|[qkv])_(global_)?(scale|zero_point)$")


def foreign_method(config: Any) -> str | None:
    """Return one of the `NAMES`, if another tool stored the model in that way."""
    method = _settings(config).get("quant_method")
    return method if method in NAMES else None


def refusal(name: str, config: Any) -> str | None:
    """Return the message that refuses a model, if it cannot be read as floats."""
    if not (settings := _settings(config)):
        return None
    if (method := settings.get("quant_method", "another tool")) not in NAMES:
        expand = f', or save from_pretrained("{name}").dequantize()' if method == "bitsandbytes" else ""
        return (
            f"{name} was quantized with {method}, which hwqat does not read. Start from the float model"
            f"{expand}. It does read {', '.join(NAMES.values())}."
        )
    if settings.get("transform_config") or settings.get("sparsity_config"):
        return f"{name} has rotated or sparse weights, which hwqat does not read. Use its float model."
    return None


def _settings(config: Any) -> dict[str, Any]:
    return {} if hasattr(config, "hwqat") else getattr(config, "quantization_config", None) or {}


def expanding(config: Any) -> Any:
    """Return the config under which transformers expands the weights as it loads, where it does that right.

    It would expand all of a compressed-tensors model's layers by the first of its schemes.
    """
    config = copy.deepcopy(config)
    settings = config.quantization_config
    settings["dequantize"] = settings["quant_method"] != "compressed-tensors"
    return config


def expand_rest(model: Any) -> None:
    if any("weight_scale" in get_direct_state_dict(module) for module in model.modules()):
        model.hf_quantizer.compressor.decompress_model(model)
