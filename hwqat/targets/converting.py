"""Giving quantized weights the form of another scheme, with their codes unchanged."""

from dataclasses import replace

from torch import Tensor, bfloat16, float16, float32

from hwqat.grids.offsets import OffsetGrid
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantizedWeight
from hwqat.models.weights import Weight, Weights
from hwqat.targets.target import Target


def narrowed(weight: Tensor) -> Tensor:
    """Return a matrix in 16 bits if that is lossless. Beside fp16 scales, transformers loads it in fp32."""
    if weight.ndim < 2 or weight.dtype != float32:
        return weight
    return next((x for dtype in (bfloat16, float16) if (x := weight.to(dtype)).equal(weight)), weight)


def converted(weights: Weights, target: Target) -> Weights:
    """Return the weights as the target holds them, without any rounding of inputs that it does not do."""
    if not (old := weights.assignment):
        return weights
    schemes = {key: target.held_as(scheme) for key, scheme in old.schemes.items()}
    activations = {one: own for one, own in old.activations.items() if target.activations(one) == own}
    new = replace(old, main=target.held_as(old.main), schemes=schemes, activations=activations)
    if old.kv_cache and not target.rounds_cache:
        kept = {key: x for key, x in weights.activation_scales.items() if key not in old.kv_cache.layers}
        weights, new = replace(weights, activation_scales=kept), replace(new, kv_cache=None)
    if schemes == old.schemes:
        return replace(weights, assignment=new)

    def load(key: str) -> Weight:
        weight = weights.load(key)
        return weight if isinstance(weight, Tensor) else convert(weight, new.schemes[key])

    return replace(weights, assignment=new, load=load)


def convert(weight: QuantizedWeight, scheme: Scheme) -> QuantizedWeight:
    """Restate a weight in a scheme whose groups divide its own. Only scales and offsets may be rounded."""
    width, grid = weight.codes.shape[1], grid_of(scheme)
    copies = width // (scheme.group_size or width) // weight.scales.shape[1]
    parts = {name: x.repeat_interleave(copies, 1) for name, x in weight.parts().items() if name != "codes"}
    weight = replace(weight, **parts | {"scales": parts["scales"].to(scheme.scale_dtype)})
    if not isinstance(grid, OffsetGrid) or weight.offsets is not None:
        return weight
    half = 1 << scheme.weight_bits - 1
    zero = half if weight.zero_points is None else half + weight.zero_points.float()
    offsets = (-zero * weight.scales.float()).to(scheme.scale_dtype)
    return QuantizedWeight((weight.codes.short() + half).to(grid.code_dtype), weight.scales, offsets=offsets)


def is_exact(weights: Weights, held: Weights) -> bool:
    """Return whether every weight kept its value."""
    if not (weights.assignment and held.assignment):
        return True
    changed = (key for key, one in weights.assignment.schemes.items() if one != held.assignment.schemes[key])
    return all(weights.floats(key, float32).equal(held.floats(key, float32)) for key in changed)
