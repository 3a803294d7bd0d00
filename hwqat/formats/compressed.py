"""How compressed-tensors describes and stores a quantized layer."""

from collections.abc import Sequence
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor

from hwqat.errors import UserError
from hwqat.quant.reference import QuantizedWeight
from hwqat.quant.schemes import SCHEMES, Scheme, make_scheme

FORMAT_VERSION = 1


def config_entries(scheme: Scheme, float_layers: Sequence[str], expand_on_load: bool) -> dict[str, Any]:
    """What `config.json` gains."""
    layout = "int-quantized" if scheme.weight_bits == 8 else "pack-quantized"
    weights = {"type": "int", "num_bits": scheme.weight_bits, "symmetric": True, "dynamic": False}
    weights |= (
        {"strategy": "group", "group_size": scheme.group_size}
        if scheme.group_size
        else {"strategy": "channel"}
    )
    group: dict[str, Any] = {"targets": ["Linear"], "format": layout, "weights": weights}
    if scheme.activations:
        group["input_activations"] = {
            "type": "int",
            "num_bits": 8,
            "symmetric": scheme.activations == "symmetric",
            "dynamic": True,
            "strategy": "token",
        }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(float_layers),
    }
    # transformers keeps only a plain Linear packed. Without this flag, a Conv1D gets random weights.
    extra = {"dequantize": True} if expand_on_load else {}
    return {
        "quantization_config": quantization | extra,
        "hwqat": {"format_version": FORMAT_VERSION, "scheme": scheme.name, "group_size": scheme.group_size},
    }


def stored_scheme(name: str, config: Any, dtype: torch.dtype) -> Scheme | None:
    """The scheme of a model that hwqat quantized, or None for a float model."""
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return None
    ours = getattr(config, "hwqat", None)
    if not ours:
        method = quantization.get("quant_method", "another tool")
        raise UserError(f"{name} was quantized with {method}, not by hwqat. Start from the float model.")
    if ours["format_version"] != FORMAT_VERSION or ours["scheme"] not in SCHEMES:
        raise UserError(
            f"{name} holds {ours['scheme']} in format version {ours['format_version']}; this hwqat reads "
            f"{', '.join(SCHEMES)} in version {FORMAT_VERSION}. Upgrade hwqat."
        )
    return make_scheme(ours["scheme"], ours["group_size"], dtype)


def layer_tensors(weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
    codes, scales = weight.codes.cpu(), weight.scales.cpu()
    if scheme.weight_bits == 8:
        return {"weight": codes, "weight_scale": scales}
    words = pack_to_int32(codes, scheme.weight_bits)
    return {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}


def loaded_weight(layer: Any, scheme: Scheme) -> QuantizedWeight | None:
    """The codes in a layer as transformers loaded it, or None if it is a float layer."""
    if not hasattr(layer, "weight_scale"):
        return None
    scales = layer.weight_scale.detach().to(scheme.scale_dtype)
    if scheme.weight_bits == 8:
        return QuantizedWeight(layer.weight.detach(), scales)
    shape = torch.Size(layer.weight_shape.tolist())
    return QuantizedWeight(unpack_from_int32(layer.weight_packed.detach(), scheme.weight_bits, shape), scales)
