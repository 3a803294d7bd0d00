"""The table of schemes: each name, with its grid."""

from dataclasses import replace

import torch

from hwqat.errors import UserError
from hwqat.grids.floats import Fp8Grid, MxFp4Grid, NvFp4Grid
from hwqat.grids.ggml import Q4Grid, Q8Grid
from hwqat.grids.grid import Grid
from hwqat.grids.integer import IntegerGrid, ZeroPointGrid
from hwqat.grids.scheme import Scheme

GRIDS: dict[str, Grid] = {
    grid.scheme.name: grid
    for grid in (
        IntegerGrid(Scheme(name="w4a8", weight_bits=4, group_size=32, activations="asymmetric")),
        IntegerGrid(Scheme(name="w4a16", weight_bits=4, group_size=32)),
        IntegerGrid(Scheme(name="w3a16", weight_bits=3, group_size=32)),
        IntegerGrid(Scheme(name="w2a16", weight_bits=2, group_size=32)),
        IntegerGrid(Scheme(name="w8a8", weight_bits=8, group_size=None, activations="symmetric")),
        IntegerGrid(Scheme(name="w8a16", weight_bits=8, group_size=None)),
        Q4Grid(Scheme(name="q4_0", weight_bits=4, group_size=32, scales="ggml")),
        Q8Grid(Scheme(name="q8_0", weight_bits=8, group_size=32, scales="ggml")),
        Fp8Grid(Scheme(name="fp8", weight_bits=8, group_size=None, activations="fp8", codes="float")),
        NvFp4Grid(Scheme(name="nvfp4", weight_bits=4, group_size=16, codes="float", scales="e4m3")),
        MxFp4Grid(Scheme(name="mxfp4", weight_bits=4, group_size=32, codes="float", scales="e8m0")),
    )
}
ASYMMETRIC = "-asym"


def plain_name(scheme: Scheme) -> str:
    """Its name in the table."""
    return scheme.name.removesuffix(ASYMMETRIC)


def grid_of(scheme: Scheme) -> Grid:
    return (type(GRIDS[scheme.name]) if scheme.name in GRIDS else ZeroPointGrid)(scheme)


def make_scheme(name: str, group_size: int | None = None, scale_dtype: torch.dtype = torch.float32) -> Scheme:
    """`scale_dtype` is the model's. A format that prescribes its scales overrides it."""
    grid = GRIDS[name.removesuffix(ASYMMETRIC)]
    scheme = grid.scheme
    if not grid.is_adjustable and group_size not in (None, scheme.group_size):
        raise UserError(f"{scheme.name} fixes its own groups, so quant.group_size={group_size} cannot apply.")
    if not grid.is_adjustable and name != scheme.name:
        raise UserError(f"{scheme.name} has no zero points, so its weights cannot be asymmetric.")
    size, dtype = group_size or scheme.group_size, grid.scale_dtype or scale_dtype
    symmetric = scheme.symmetric and name == scheme.name
    return replace(scheme, name=name, group_size=size, scale_dtype=dtype, symmetric=symmetric)


def make_side_scheme(name: str, group_size: int | None, symmetric: bool, scale_dtype: torch.dtype) -> Scheme:
    """A scheme beside a run's main one, with those of the run's settings that it leaves open."""
    grid = GRIDS[name]
    if not grid.is_adjustable:
        return make_scheme(name, scale_dtype=scale_dtype)
    size = grid.scheme.group_size and group_size
    return make_scheme(name + ("" if symmetric else ASYMMETRIC), size, scale_dtype)
