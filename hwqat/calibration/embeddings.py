"""Calibrating the embedding and the head. A tied table is rounded once, for both of its uses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hwqat.calibration.gptq import Factor, round_rows
from hwqat.calibration.sensitivity import Sensitivity
from hwqat.calibration.writing import put_values
from hwqat.distributed import collectives
from hwqat.grids.tensors import QuantizedWeight
from hwqat.kernels.device import HOST
from hwqat.layers.qat_weights import weight_rounding
from hwqat.models.prediction import LanguageModel
from hwqat.output.stage_cache import Tensors

DAMPING = 0.1  # most rows are for tokens that the data lacks
WEIGHTS_AT_ONCE = 1 << 22
EMBEDDING = "rounded embedding"


def embedding_factor(key: str, width: int, sensitivity: Sensitivity) -> Factor:
    return Factor.of(sensitivity.grams.get(key, torch.eye(width)), DAMPING)


def calibrate_embeddings(model: Any, original: LanguageModel, sensitivity: Sensitivity) -> Tensors:
    """The weights and fits of those of `model` that have a fit, and any rounded values of the `EMBEDDING`."""
    found = Tensors()
    for key, names in _uses(model, original).items():
        (height, width), spill = original.structure.shapes[key], original.context.spill
        at_once, factor = max(1, WEIGHTS_AT_ONCE // width), embedding_factor(key, width, sensitivity)
        parts = [slice(start, start + at_once) for start in range(0, height, at_once)]
        work = partial(_calibrate_rows, original, key, model.get_submodule(names[0]), names, factor)
        for rows, made in zip(parts, collectives.shared(work, parts), strict=True):
            for name, x in made.items():
                if name not in found:
                    found[name] = spill.empty((height, x.shape[1]), x.dtype)
                found[name][rows] = x.to(HOST)
    return found


def _calibrate_rows(
    original: LanguageModel, key: str, owner: Any, names: list[str], factor: Factor, rows: slice
) -> Tensors:
    table, grid = original.module.get_parameter(key), owner.weight_rounding.kernels["weight"].grid
    part = table[rows].to(original.context.device, torch.float32)
    weight, fit = round_rows(part, factor, grid, not owner.weight_rounding.positive_scales)
    made = {f"{key}.{name}": x for name, x in fit.parts().items() if name != "spacing"}
    made[key] = cast_keeping_codes(weight, owner.weight.dtype, partial(grid.encode, params=fit))
    if original.structure.embedding in names:
        made[EMBEDDING] = grid.encode(weight, fit).dequantize(table.dtype)
    return made


def put_tables(model: Any, original: LanguageModel, tables: Tensors, adopt: bool) -> None:
    for key, names in _uses(model, original).items():
        fit = {name.removeprefix(f"{key}."): x for name, x in tables.items() if name.startswith(f"{key}.")}
        for owner in map(model.get_submodule, names):
            put_values(owner, {"weight": tables[key]}, adopt)
            put_values(owner.weight_rounding, fit, adopt)


def _uses(model: Any, original: LanguageModel) -> dict[str, list[str]]:
    """The modules with a fit, by the key of the table that they hold."""
    structure, uses = original.structure, dict[str, list[str]]()
    for name in structure.embeddings:
        if (rounding := weight_rounding(model.get_submodule(name))) and rounding.fit():
            uses.setdefault(structure.ties.get(f"{name}.weight", f"{name}.weight"), []).append(name)
    return uses


def cast_keeping_codes(
    weight: Tensor,
    dtype: torch.dtype,
    encode: Callable[[Tensor], QuantizedWeight],
    turn: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """A narrower dtype may push a weight into the next code's cell. Then it takes its own cell's centre.

    `turn` lays codes out as the weight is.
    """
    if dtype == weight.dtype:
        return weight
    narrow, wanted = weight.to(dtype), encode(weight)
    return torch.where(turn(encode(narrow).codes == wanted.codes), narrow, turn(wanted.dequantize(dtype)))
