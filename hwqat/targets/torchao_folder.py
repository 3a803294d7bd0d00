"""A Hugging Face folder of torchao's tensor subclasses. No other module of the exports touches torchao."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torchao import quantization as ao
from torchao.float8.inference import Float8MMConfig
from torchao.prototype.mx_formats.inference_workflow import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs, QuantizeTensorToInt8Kwargs
from transformers import TorchAoConfig

from hwqat.errors import UserError
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of, plain_name
from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weight, Weights
from hwqat.targets.compressed_tensors.layout import layer_tensors
from hwqat.targets.target import Target

# Its MX tensors must round their activations too, and its int8 product ignores a weight's zero points.
NO_KERNELS = {"mxfp4": "quant.scheme=nvfp4", "w8a8-asym": "quant.symmetric=true"}
BY_ROWS = "quant.group_size=null"  # and that product takes one scale for a row
XNNPACK_BLOCK = 32  # XNN_MIN_BLOCKSIZE


class TorchaoFolder(Target):
    schemes = "w4a8", "w8a8", *(f"w{n}a16" for n in (2, 3, 4, 5, 6, 8)), "q4_0", "q8_0", "fp8", "nvfp4"

    def holds(self, scheme: Scheme) -> bool:
        return super().holds(scheme) and not _remedy(scheme)

    def refusal(self, scheme: Scheme, layer: str) -> str:
        name = f"{scheme.name} layers" + (" in groups" if _remedy(scheme) == BY_ROWS else "")
        return f"torchao cannot run {name}. Make the model with {_remedy(scheme) or 'quant.scheme=w4a8'}."

    def check(self, assignment: Assignment | None) -> None:
        name, structure = self.spec.name, self.spec.structure
        if assignment is None:
            remedy = f"Quantize it first: hwqat run qat model={name}"
            raise UserError(f"{name} is a float model, and has no codes for torchao. {remedy}")
        if any(structure.linear[layer] is not nn.Linear for layer in assignment.of_role("linear")):
            raise UserError("torchao's tensors serve plain Linear layers only. Use --format float.")
        if structure.experts:
            raise UserError("transformers cannot run these experts on torchao's tensors. Use --format float.")
        super().check(assignment)

    def write(self, weights: Weights, path: Path) -> None:
        assert weights.assignment is not None
        schemes, skeleton, state = weights.assignment.schemes, self.spec.skeleton(), {}
        settings, scales = {}, []
        for key, weight in weights.items():
            if isinstance(weight, Tensor):
                state[key] = weight
                continue
            config, state[key] = _converted(weight, schemes[key], self.spec.dtype)
            settings[key.removesuffix(".weight")] = config
            scales += [weight.scales] if self.spec.structure.role(key) == "linear" else []
        skeleton.config.architectures = [type(skeleton).__name__]
        embeddings = {"include_input_output_embeddings": bool(weights.assignment.of_role("embedding"))}
        skeleton.config.quantization_config = TorchAoConfig(ao.FqnToConfig(settings), **embeddings)
        skeleton.config.save_pretrained(path)
        tensors, metadata = flatten_tensor_state_dict(state)
        save_file({key: t.contiguous() for key, t in tensors.items()}, path / "model.safetensors", metadata)
        self.write_companions(weights, path)
        linear = set(weights.assignment.of_role("linear").values())
        self.notes.append(_xnnpack_verdict(linear, scales, self.spec.dtype))

    def differences(self, weights: Weights, path: Path) -> list[str]:
        assert weights.assignment is not None
        state = self.reopen(path).load_with_transformers().state_dict()
        schemes = weights.assignment.schemes
        return [key for key, weight in weights.items() if not _same(state[key], weight, schemes.get(key))]


def _remedy(scheme: Scheme) -> str | None:
    """Return the setting to use instead, if torchao stores the scheme but cannot run it."""
    return NO_KERNELS.get(scheme.name, BY_ROWS if scheme.name == "w8a8" and scheme.group_size else None)


def _converted(weight: QuantizedWeight, scheme: Scheme, dtype: torch.dtype) -> tuple[Any, Any]:
    """Return torchao's config for the layer, and its tensor."""
    block, rows = [1, weight.codes.shape[1] // weight.scales.shape[1]], ao.PerRow()
    codes, scales, zeros = weight.codes, weight.scales, weight.zero_points
    zeros = torch.zeros_like(scales, dtype=torch.int8) if zeros is None else zeros
    match plain_name(scheme):
        case "nvfp4":
            stored = layer_tensors(weight, scheme)
            layer_scale = stored["weight_global_scale"].reciprocal().squeeze()
            packed = stored["weight_packed"], stored["weight_scale"]
            return NVFP4WeightOnlyConfig(), NVFP4Tensor(*packed, block[1], dtype, layer_scale)
        case "fp8":
            return ao.Float8DynamicActivationFloat8WeightConfig(granularity=rows), ao.Float8Tensor(
                weight.codes.to(torch.float8_e4m3fn),
                weight.scales.float(),
                block,
                mm_config=Float8MMConfig(use_fast_accum=True),
                act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=rows),
                dtype=dtype,
            )
        case "w8a8":
            tokens = QuantizeTensorToInt8Kwargs(rows)
            tensor = ao.Int8Tensor(codes, scales.float(), block, dtype, zeros, act_quant_kwargs=tokens)
            return ao.Int8DynamicActivationInt8WeightConfig(version=2), tensor
    activations = "int8_asym_per_token" if grid_of(scheme).rounds_activations else None
    config = ao.Int8DynamicActivationIntxWeightConfig if activations else ao.IntxWeightOnlyConfig
    bits = getattr(torch, f"int{scheme.weight_bits}")
    groups = ao.PerGroup(scheme.group_size) if scheme.group_size else ao.PerAxis(0)
    mapping = ao.MappingType.SYMMETRIC if weight.zero_points is None else ao.MappingType.ASYMMETRIC
    tensor = ao.IntxUnpackedToInt8Tensor(codes, scales.to(dtype), zeros, bits, (*block,), dtype, activations)
    return config(bits, groups, mapping), tensor


def _same(found: Any, weight: Weight, scheme: Any) -> bool:
    if isinstance(weight, Tensor):
        return torch.equal(found, weight)
    expected = _converted(weight, scheme, found.dtype)[1]
    parts = expected.__tensor_flatten__()[0]
    return (
        type(found) is type(expected)
        and all(torch.equal(getattr(found, part).float(), getattr(expected, part).float()) for part in parts)
        and torch.equal(found.dequantize(), weight.dequantize(found.dtype))
    )


def _xnnpack_verdict(schemes: set[Scheme], scales: list[Tensor], dtype: torch.dtype) -> str:
    """Say whether XNNPACK's 4-bit kernels apply: int8 inputs, no zero points, positive bf16 scales."""
    kernels = "the 4-bit kernels of ExecuTorch's XNNPACK"
    if others := sorted(scheme.name for scheme in schemes if scheme.name != "w4a8"):
        fault, remedy = f"it has {others[0]} layers", "quant.scheme=w4a8 quant.positive_scales=true"
    elif any(grid_of(scheme).block_size % XNNPACK_BLOCK for scheme in schemes):
        fault, remedy = f"its groups are no multiple of {XNNPACK_BLOCK}", f"quant.group_size={XNNPACK_BLOCK}"
    elif not all((part > 0).all() and torch.equal(part.bfloat16().float(), part.float()) for part in scales):
        fault, remedy = "its scales are not all positive bf16 numbers", "quant.positive_scales=true"
    elif dtype == torch.bfloat16:  # the partitioner takes fp32 and fp16 only
        remedy = "Use --format executorch, which does."
        return f"This folder does not qualify for {kernels}: it is in bf16. {remedy}"
    else:
        return f"The model qualifies for {kernels}."
    return f"The model does not qualify for {kernels}: {fault}. Make it with {remedy}."
