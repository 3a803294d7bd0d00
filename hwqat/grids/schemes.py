"""The table of schemes: each name, with its grid."""

from dataclasses import replace
from typing import Any

import torch

from hwqat.errors import UserError
from hwqat.grids.floats import Fp8BlockGrid, Fp8Grid, MxFp4Grid, NvFp4Grid
from hwqat.grids.ggml import GgmlOffsetGrid, Iq4Grid, Q4Grid, Q5Grid, Q8Grid
from hwqat.grids.grid import Grid
from hwqat.grids.i_quants import VectorGrid
from hwqat.grids.integer import IntegerGrid, ZeroPointGrid
from hwqat.grids.k_quants import Iq4XsGrid, OffsetKGrid, SymmetricKGrid
from hwqat.grids.offsets import MlxGrid
from hwqat.grids.scheme import Scheme


def _ggml(name: str, bits: int, group_size: int, **more: Any) -> Scheme:
    return Scheme(name=name, weight_bits=bits, group_size=group_size, scales="ggml", **more)


def _with_input_groups(name: str, bits: int, group_size: int, scales: str, inputs: Any) -> Scheme:
    sizes: dict[str, Any] = {"weight_bits": bits, "group_size": group_size}
    return Scheme(name=name, **sizes, codes="float", scales=scales, input_groups=inputs)


GRIDS: dict[str, Grid] = {
    grid.scheme.name: grid
    for grid in (
        IntegerGrid(Scheme(name="w4a8", weight_bits=4, group_size=32, activations="asymmetric")),
        IntegerGrid(Scheme(name="w4a16", weight_bits=4, group_size=32)),
        IntegerGrid(Scheme(name="w6a16", weight_bits=6, group_size=32)),
        IntegerGrid(Scheme(name="w5a16", weight_bits=5, group_size=32)),
        IntegerGrid(Scheme(name="w3a16", weight_bits=3, group_size=32)),
        IntegerGrid(Scheme(name="w2a16", weight_bits=2, group_size=32)),
        IntegerGrid(Scheme(name="w8a8", weight_bits=8, group_size=None, activations="symmetric")),
        IntegerGrid(Scheme(name="w8a16", weight_bits=8, group_size=None)),
        Q4Grid(_ggml("q4_0", 4, 32)),
        Q8Grid(_ggml("q8_0", 8, 32)),
        Fp8Grid(Scheme(name="fp8", weight_bits=8, group_size=None, activations="fp8", codes="float")),
        NvFp4Grid(Scheme(name="nvfp4", weight_bits=4, group_size=16, codes="float", scales="e4m3")),
        MxFp4Grid(Scheme(name="mxfp4", weight_bits=4, group_size=32, codes="float", scales="e8m0")),
        NvFp4Grid(_with_input_groups("nvfp4-w4a4", 4, 16, "e4m3", "nvfp4")),
        MxFp4Grid(_with_input_groups("mxfp4-w4a4", 4, 32, "e8m0", "mxfp4")),
        Fp8BlockGrid(_with_input_groups("fp8-block", 8, 128, "blocks", "fp8")),
        GgmlOffsetGrid(_ggml("q4_1", 4, 32, symmetric=False)),
        Q5Grid(_ggml("q5_0", 5, 32)),
        GgmlOffsetGrid(_ggml("q5_1", 5, 32, symmetric=False)),
        Iq4Grid(_ggml("iq4_nl", 4, 32, codes="table")),
        Iq4XsGrid(_ggml("iq4_xs", 4, 32, codes="table")),
        VectorGrid(_ggml("iq1_s", 1, 32, codes="vectors")),
        VectorGrid(_ggml("iq1_m", 1, 16, codes="vectors")),
        VectorGrid(_ggml("iq2_xxs", 2, 32, codes="vectors")),
        VectorGrid(_ggml("iq2_xs", 2, 16, codes="vectors")),
        VectorGrid(_ggml("iq2_s", 2, 16, codes="vectors")),
        VectorGrid(_ggml("iq3_xxs", 3, 32, codes="vectors")),
        VectorGrid(_ggml("iq3_s", 3, 32, codes="vectors")),
        OffsetKGrid(_ggml("q2_k", 2, 16, symmetric=False)),
        SymmetricKGrid(_ggml("q3_k", 3, 16)),
        OffsetKGrid(_ggml("q4_k", 4, 32, symmetric=False)),
        OffsetKGrid(_ggml("q5_k", 5, 32, symmetric=False)),
        SymmetricKGrid(_ggml("q6_k", 6, 16)),
        *(
            MlxGrid(Scheme(name=f"mlx{bits}", weight_bits=bits, group_size=64, scales="mlx", symmetric=False))
            for bits in (2, 3, 4, 5, 6, 8)
        ),
    )
}
MIXES = {"q3_k_m": "q3_k", "q4_k_s": "q4_k", "q4_k_m": "q4_k", "q5_k_m": "q5_k"}
"""llama-quantize's choices of a type for each tensor, each with the type that most tensors get."""
ASYMMETRIC = "-asym"


def plain_name(scheme: Scheme) -> str:
    """Return the scheme's name in `GRIDS`, without the suffix for zero points."""
    return scheme.name.removesuffix(ASYMMETRIC)


def grid_of(scheme: Scheme) -> Grid:
    return (type(GRIDS[scheme.name]) if scheme.name in GRIDS else ZeroPointGrid)(scheme)


def make_scheme(name: str, group_size: int | None = None, scale_dtype: torch.dtype = torch.float32) -> Scheme:
    """Return the scheme of that name. `scale_dtype` is the model's, unless the format prescribes one."""
    grid = GRIDS[name.removesuffix(ASYMMETRIC)]
    scheme = grid.scheme
    if not grid.is_adjustable and group_size not in (None, scheme.group_size, *grid.group_sizes):
        sizes = ", ".join(map(str, grid.group_sizes))
        own = f"takes groups of {sizes}" if sizes else "fixes its own groups"
        raise UserError(f"{scheme.name} {own}, so quant.group_size={group_size} cannot apply.")
    if not grid.is_adjustable and name != scheme.name:
        cause = "has no zero points, so its weights cannot be asymmetric"
        cause = cause if scheme.symmetric else "has offsets. Leave quant.symmetric out"
        raise UserError(f"{scheme.name} {cause}.")
    size, dtype = group_size or scheme.group_size, grid.scale_dtype or scale_dtype
    symmetric = scheme.symmetric and name == scheme.name
    return replace(scheme, name=name, group_size=size, scale_dtype=dtype, symmetric=symmetric)


def make_side_scheme(name: str, group_size: int | None, symmetric: bool, scale_dtype: torch.dtype) -> Scheme:
    """Return a scheme beside a run's main one, with those of the run's settings that it leaves open."""
    grid = GRIDS[name]
    if not grid.is_adjustable:
        return make_scheme(name, group_size if group_size in grid.group_sizes else None, scale_dtype)
    size = grid.scheme.group_size and group_size
    return make_scheme(name + ("" if symmetric else ASYMMETRIC), size, scale_dtype)


def may_replace(other: Scheme, scheme: Scheme) -> bool:
    """Return whether a budget may give `other` in place of `scheme`. Input rounding sets the speed, so it
    stays, but that FP8 may stand among layers with FP4 inputs."""

    def family(one: Scheme) -> tuple[object, ...]:
        return one.scales, one.codes == "float", one.activations is None, one.input_groups

    return family(other) == family(scheme) or (grid_of(scheme).has_fp4_inputs and other.name == "fp8")


def names_with_bits(bits: float) -> list[str]:
    return [name for name, grid in GRIDS.items() if grid.scheme.weight_bits == bits]
