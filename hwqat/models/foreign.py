"""Models that another tool quantized: those that can be read as floats, and the remedy for the rest."""

import copy
import re
from typing import Any

from compressed_tensors.utils import get_direct_state_dict

from hwqat.errors import UserError

NAMES = {"fp8": "FP8", "mxfp4": "MXFP4", "compressed-tensors": "compressed-tensors"}
# What such a model holds for rounding its activations and its cache, which the float model does not do.
ACTIVATION_SCALES = re.compile(r"\.(input|output|activation|[qkv])_(global_)?(scale|zero_point)$")


def foreign_method(name: str, config: Any) -> str | None:
    """None for a float model, and for one of hwqat's."""
    settings = getattr(config, "quantization_config", None)
    if not settings or hasattr(config, "hwqat"):
        return None
    method: str = settings.get("quant_method", "another tool")
    if method not in NAMES:
        expand = ', or save from_pretrained("NAME").dequantize()' * (method == "bitsandbytes")
        raise UserError(
            f"{name} was quantized with {method}, which hwqat does not read. Start from the float model"
            f"{expand.replace('NAME', name)}. It does read {', '.join(NAMES.values())}."
        )
    if settings.get("transform_config") or settings.get("sparsity_config"):
        raise UserError(
            f"{name} has rotated or sparse weights, which hwqat does not read. Use its float model."
        )
    return method


def expanding(config: Any) -> Any:
    """The config under which transformers expands the weights as it loads them, where it does that right.

    It would expand all of a compressed-tensors model's layers by the first of its schemes.
    """
    config = copy.deepcopy(config)
    config.quantization_config["dequantize"] = (
        config.quantization_config["quant_method"] != "compressed-tensors"
    )
    return config


def expand_rest(model: Any) -> None:
    if any("weight_scale" in get_direct_state_dict(module) for module in model.modules()):
        model.hf_quantizer.compressor.decompress_model(model)
