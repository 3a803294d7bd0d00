"""How compressed-tensors describes and stores a quantized layer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale, decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from torch import Tensor, nn

from hwqat.errors import UserError
from hwqat.grids.reference import NVFP4_GLOBAL_SCALE, QuantizedWeight
from hwqat.grids.schemes import ASYMMETRIC, SCHEMES, Scheme, make_scheme

FORMAT_VERSION = 1
EXPERTS = r"re:.*experts\.\d+\.\w+$"  # transformers finds their group by the word in this pattern

Role = Literal["linear", "vocabulary", "experts"]


@dataclass(frozen=True)
class Coded:
    """A weight with its scheme. The matrices of a stack of experts lie one below the other."""

    scheme: Scheme
    weight: QuantizedWeight
    role: Role = "linear"


@dataclass(frozen=True)
class StoredSchemes:
    main: Scheme
    exceptions: Mapping[str, Scheme]
    """By the name of the layer."""

    def of(self, layer: str) -> Scheme:
        return self.exceptions.get(layer, self.main)

    def all(self) -> set[Scheme]:
        return {self.main, *self.exceptions.values()}


def config_entries(
    layers: Mapping[str, tuple[Scheme, Role]], float_layers: Sequence[str], expand_on_load: bool
) -> dict[str, Any]:
    """What `config.json` gains."""
    names: dict[tuple[Scheme, Role], list[str]] = {}
    for name, kind in layers.items():
        names.setdefault(kind, []).append(name)
    main, *others = sorted(names, key=lambda kind: (kind[1] != "linear", -len(names[kind])))
    groups = [_group(*kind, [EXPERTS] if kind[1] == "experts" else names[kind]) for kind in others]
    groups.append(_group(*main, ["Linear"]))  # last, or the loader warns that the names matched nothing
    layouts = {group["format"] for group in groups}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(float_layers),
    }
    # transformers keeps only a plain Linear packed. Without this flag, a Conv1D gets random weights.
    extra = {"dequantize": True} if expand_on_load else {}
    exceptions = [_record(kind[0]) | {"layers": names[kind]} for kind in others]
    return {
        "quantization_config": quantization | extra,
        "hwqat": {"format_version": FORMAT_VERSION, **_record(main[0]), "exceptions": exceptions},
    }


def stored_schemes(name: str, config: Any) -> StoredSchemes | None:
    """The schemes of a model that hwqat quantized, or None for a float model."""
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return None
    ours = getattr(config, "hwqat", None)
    if not ours:
        method = quantization.get("quant_method", "another tool")
        raise UserError(f"{name} was quantized with {method}, not by hwqat. Start from the float model.")

    def read(record: Mapping[str, Any]) -> Scheme:
        scheme = record.get("scheme", "a scheme")
        if ours["format_version"] != FORMAT_VERSION or scheme.removesuffix(ASYMMETRIC) not in SCHEMES:
            raise UserError(
                f"{name} holds {scheme} in format version {ours['format_version']}; this hwqat reads "
                f"{', '.join(SCHEMES)} in version {FORMAT_VERSION}. Upgrade hwqat."
            )
        dtype = getattr(torch, record["scale_dtype"]) if "scale_dtype" in record else config.dtype
        return make_scheme(scheme, record["group_size"], dtype)

    return StoredSchemes(
        read(ours),
        {layer: read(record) for record in ours.get("exceptions", ()) for layer in record["layers"]},
    )


def load_dtype(schemes: set[Scheme], dtype: torch.dtype) -> torch.dtype:
    """For `config.json`, given the model's own. transformers casts the scales to it as it loads them."""
    if any(scheme.is_fp4 for scheme in schemes):
        return torch.bfloat16  # compressed-tensors expands FP4 to nothing else
    return dtype if all(scheme.scale_dtype == dtype for scheme in schemes) else torch.float32


def layer_tensors(coded: Coded) -> dict[str, Tensor]:
    scheme, weight = coded.scheme, coded.weight.to(torch.device("cpu"))
    codes, scales, zero_points = weight.codes, weight.scales, weight.zero_points
    match _layout(scheme, coded.role):
        case "nvfp4-pack-quantized":
            return {
                "weight_packed": pack_fp4_to_uint8(codes),
                "weight_scale": (scales * NVFP4_GLOBAL_SCALE).to(torch.float8_e4m3fn),
                "weight_global_scale": torch.tensor([NVFP4_GLOBAL_SCALE]),
            }
        case "mxfp4-pack-quantized":
            exponents = compress_mx_scale(scales.float(), torch.uint8)
            return {"weight_packed": pack_fp4_to_uint8(codes), "weight_scale": exponents}
        case "float-quantized":
            return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale": scales}
        case "pack-quantized":
            words = pack_to_int32(codes, scheme.weight_bits)
            tensors = {"weight_packed": words, "weight_shape": torch.tensor(codes.shape)}
            if zero_points is not None:
                zero_points = pack_to_int32(zero_points, scheme.weight_bits, packed_dim=0)
        case _:
            tensors = {"weight": codes}
    return (
        tensors
        | {"weight_scale": scales}
        | ({} if zero_points is None else {"weight_zero_point": zero_points})
    )


def read_tensors(tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantizedWeight:
    """The reverse of `layer_tensors`."""
    scales, packed = tensors["weight_scale"], tensors.get("weight_packed")
    zero_points = None if scheme.symmetric else tensors["weight_zero_point"]
    if packed is None:
        codes = tensors["weight"].to(torch.int8 if scheme.codes == "int" else torch.bfloat16)
    elif scheme.codes == "float":
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1])
        is_mx = scheme.scales == "e8m0"
        scales = decompress_mx_scale(scales) if is_mx else scales.float() / tensors["weight_global_scale"]
    else:
        codes = unpack_from_int32(packed, scheme.weight_bits, torch.Size(tensors["weight_shape"].tolist()))
        if zero_points is not None:
            zero_points = unpack_from_int32(zero_points, scheme.weight_bits, scales.shape, packed_dim=0)
    return QuantizedWeight(codes, scales.to(scheme.scale_dtype), zero_points)


def loaded_layers(
    model: Any, schemes: StoredSchemes | None, only: Role | None = None
) -> Iterator[tuple[str, Coded]]:
    """The layers in which transformers kept the codes: not experts, which it expands as it loads them."""
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    for name in [name for name, layer in model.named_modules() if hasattr(layer, "weight_scale")]:
        layer = model.get_submodule(name)
        role: Role = "vocabulary" if layer in vocabulary else "linear"
        if schemes and only in (None, role):
            yield name, Coded(schemes.of(name), read_tensors(layer.state_dict(), schemes.of(name)), role)


def expand_layers(model: Any, layers: Iterable[tuple[str, Coded]], dtype: torch.dtype) -> None:
    """Make loaded layers the plain ones that they were before compressed-tensors took them over."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied, table = embedding.weight is head.weight, None
    for name, coded in layers:
        layer = model.get_submodule(name)
        for part, tensor in layer.state_dict().items():
            if part != "bias":
                delattr(layer, part)
            if not part.startswith(("weight", "bias")):  # it was a buffer
                layer.register_buffer(part, tensor, persistent=False)
        for attribute in ("forward", "quantization_scheme", "quantization_status"):
            vars(layer).pop(attribute, None)
        is_shared = is_tied and coded.role == "vocabulary"
        if is_shared and table is not None:
            layer.weight = table
            continue
        layer.weight = nn.Parameter(coded.weight.dequantize(dtype), requires_grad=False)
        table = layer.weight if is_shared else table


def _record(scheme: Scheme) -> dict[str, Any]:
    dtype = str(scheme.scale_dtype).removeprefix("torch.")
    return {"scheme": scheme.name, "group_size": scheme.group_size, "scale_dtype": dtype}


def _layout(scheme: Scheme, role: Role) -> str:
    if role == "vocabulary":
        return "naive-quantized"  # transformers cannot load a packed embedding
    if scheme.codes == "float":
        return "float-quantized" if scheme.weight_bits == 8 else f"{scheme.name}-pack-quantized"
    return "int-quantized" if scheme.weight_bits == 8 and scheme.activations else "pack-quantized"


def _group(scheme: Scheme, role: Role, targets: Sequence[str]) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "type": scheme.codes,
        "num_bits": scheme.weight_bits,
        "symmetric": scheme.symmetric,
        "dynamic": False,
    }
    weights |= (
        {"strategy": "group", "group_size": scheme.group_size}
        if scheme.group_size
        else {"strategy": "channel"}
    )
    if scheme.scales == "e4m3":
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    if scheme.scales == "e8m0":
        weights["scale_dtype"] = "torch.uint8"
    group: dict[str, Any] = {"targets": list(targets), "format": _layout(scheme, role), "weights": weights}
    if scheme.activations:
        group["input_activations"] = {
            "type": "float" if scheme.activations == "fp8" else "int",
            "num_bits": 8,
            "symmetric": scheme.activations != "asymmetric",
            "dynamic": True,
            "strategy": "token",
        }
    return group
