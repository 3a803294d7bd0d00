"""A Hugging Face folder of torchao's tensor subclasses. No other module of the exports touches torchao."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.prototype.mx_formats.inference_workflow import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs, QuantizeTensorToInt8Kwargs
from transformers import TorchAoConfig

from hwqat.errors import UserError
from hwqat.grids.schemes import Scheme
from hwqat.models.source import ModelSource
from hwqat.models.weights import Contents
from hwqat.targets.compressed_tensors.experts import expert_stacks
from hwqat.targets.compressed_tensors.layout import Coded, layer_tensors

# Its MX tensors must round their activations too, and its int8 product ignores a weight's zero points.
NO_KERNELS = {"mxfp4": "quant.scheme=nvfp4", "w8a8-asym": "quant.symmetric=true"}
XNNPACK_BLOCK = 32  # XNN_MIN_BLOCKSIZE


class TorchaoFolder:
    def __init__(self, source: ModelSource) -> None:
        self.notes: list[str] = []
        if not source.schemes:
            raise UserError(
                f"{source.name} is a float model, and has no codes for torchao. "
                f"Quantize it first: hwqat run qat model={source.name}"
            )
        if source.config.quantization_config.get("dequantize"):
            raise UserError("torchao's tensors serve plain Linear layers only. Use --format float.")
        if expert_stacks(source.skeleton()):
            raise UserError("transformers cannot run these experts on torchao's tensors. Use --format float.")
        for scheme in source.schemes.all():
            if scheme.name in NO_KERNELS:
                name = NO_KERNELS[scheme.name]
                raise UserError(f"torchao cannot run {scheme.name} layers. Make the model with {name}.")

    def write(self, contents: Contents, path: Path) -> None:
        dtype, skeleton = contents.source.dtype, contents.source.skeleton()
        coded = {key: value for key, value in contents.tensors.items() if isinstance(value, Coded)}
        state = {
            key: _subclass(coded[key], dtype) if key in coded else t for key, t in contents.tensors.items()
        }
        settings = {key.removesuffix(".weight"): _config(value.scheme) for key, value in coded.items()}
        skeleton.config.dtype = dtype
        skeleton.config.architectures = [type(skeleton).__name__]
        skeleton.config.quantization_config = TorchAoConfig(
            ao.FqnToConfig(settings),
            include_input_output_embeddings=any(value.role == "vocabulary" for value in coded.values()),
        )
        skeleton.config.save_pretrained(path)
        tensors, metadata = flatten_tensor_state_dict(state)
        save_file({key: t.contiguous() for key, t in tensors.items()}, path / "model.safetensors", metadata)
        contents.write_companions(path)
        self.notes.append(_xnnpack_verdict([value for value in coded.values() if value.role == "linear"]))

    def differences(self, contents: Contents, path: Path) -> list[str]:
        state = contents.source.load_folder(path).state_dict()
        return [key for key, value in contents.tensors.items() if not _same(state[key], value)]


def _config(scheme: Scheme) -> Any:
    if scheme.is_fp4:
        return NVFP4WeightOnlyConfig()
    if scheme.codes == "float":
        return ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    if scheme.activations == "symmetric":
        return ao.Int8DynamicActivationInt8WeightConfig(version=2)
    bits = getattr(torch, f"int{scheme.weight_bits}")
    groups = ao.PerGroup(scheme.group_size) if scheme.group_size else ao.PerAxis(0)
    mapping = ao.MappingType.SYMMETRIC if scheme.symmetric else ao.MappingType.ASYMMETRIC
    if scheme.activations:
        return ao.Int8DynamicActivationIntxWeightConfig(bits, groups, mapping)
    return ao.IntxWeightOnlyConfig(bits, groups, mapping)


def _subclass(coded: Coded, dtype: torch.dtype) -> Any:
    scheme, weight = coded.scheme, coded.weight
    block = [1, scheme.group_size or weight.codes.shape[1]]
    if scheme.is_fp4:
        stored = layer_tensors(coded)
        layer_scale = stored["weight_global_scale"].reciprocal().squeeze()
        return NVFP4Tensor(
            stored["weight_packed"], stored["weight_scale"], scheme.group_size, dtype, layer_scale
        )
    if scheme.codes == "float":
        return ao.Float8Tensor(
            weight.codes.to(torch.float8_e4m3fn),
            weight.scales.float(),
            block,
            mm_config=Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=ao.PerRow()),
            dtype=dtype,
        )
    zero_points = weight.zero_points
    if zero_points is None:
        zero_points = torch.zeros_like(weight.scales, dtype=torch.int8)
    if scheme.activations == "symmetric":
        tokens = QuantizeTensorToInt8Kwargs(ao.PerRow())
        return ao.Int8Tensor(
            weight.codes, weight.scales.float(), block, dtype, zero_points, act_quant_kwargs=tokens
        )
    bits = getattr(torch, f"int{scheme.weight_bits}")
    activations = "int8_asym_per_token" if scheme.activations else None
    return ao.IntxUnpackedToInt8Tensor(
        weight.codes, weight.scales.to(dtype), zero_points, bits, tuple(block), dtype, activations
    )


def _same(found: Any, value: Tensor | Coded) -> bool:
    if not isinstance(value, Coded):
        return torch.equal(found, value)
    expected = _subclass(value, found.dtype)
    return (
        type(found) is type(expected)
        and all(
            torch.equal(getattr(found, part).float(), getattr(expected, part).float())
            for part in expected.__tensor_flatten__()[0]
        )
        and torch.equal(found.dequantize(), value.weight.dequantize(found.dtype))
    )


def _xnnpack_verdict(layers: list[Coded]) -> str:
    """Its 4-bit kernels take int8 activations, no zero points, and a positive bf16 scale for each block."""
    schemes, scales = {layer.scheme for layer in layers}, [layer.weight.scales for layer in layers]
    if others := sorted(scheme.name for scheme in schemes if scheme.name != "w4a8"):
        fault, remedy = f"it has {others[0]} layers", "quant.scheme=w4a8 quant.positive_scales=true"
    elif any((scheme.group_size or 1) % XNNPACK_BLOCK for scheme in schemes):
        fault, remedy = f"its groups are no multiple of {XNNPACK_BLOCK}", f"quant.group_size={XNNPACK_BLOCK}"
    elif not all((part > 0).all() and torch.equal(part.bfloat16().float(), part.float()) for part in scales):
        fault, remedy = "its scales are not all positive bf16 numbers", "quant.positive_scales=true"
    else:
        return "The model qualifies for the 4-bit kernels of ExecuTorch's XNNPACK."
    return (
        f"The model does not qualify for the 4-bit kernels of ExecuTorch's XNNPACK: {fault}. "
        f"Make it with {remedy}."
    )
