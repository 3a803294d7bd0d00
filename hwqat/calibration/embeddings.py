"""Calibrating the embedding and the head. If they are tied, the weight is rounded once for both uses."""

from functools import partial
from math import prod

import torch

from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.copies import cast_keeping_codes
from hwqat.calibration.factor import Factor
from hwqat.calibration.gptq import round_rows
from hwqat.calibration.head_smoothing import HeadSmoothing
from hwqat.calibration.sensitivity import Sensitivity
from hwqat.distributed import collectives
from hwqat.grids.schemes import grid_of
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.layers.weight_quantizer import stored_params
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import QuantPlan
from hwqat.models.structure import ModelStructure
from hwqat.output.stage_cache import Tensors

# Most rows are for tokens that the data lacks, so the damping is strong. It goes by the median energy:
# three of GPT-2's 768 inputs hold 96% of the sum, and a share of the mean would drown all the others.
DAMPING, LEAST_DAMPING = 0.3, 3e-4  # the latter is of the mean, and covers the factorization's rounding
WEIGHTS_AT_ONCE = 1 << 22
ROUNDED_EMBEDDING = "rounded embedding"


def embedding_factor(
    key: str,
    width: int,
    sensitivity: Sensitivity,
    context: DeviceContext,
    together: int = 1,
    smoothing: HeadSmoothing | None = None,
) -> Factor:
    gram = sensitivity.grams.get(key, torch.eye(width))
    gram = gram / torch.outer(smoothing.factors, smoothing.factors) if smoothing else gram
    energies = gram.diagonal()
    damping = max(LEAST_DAMPING * float(energies.mean()), DAMPING * float(energies.median()))
    return Factor.of(gram.tril()[None].to(context.factorizing_device), damping, context.device, together)


def weights_at_once(structure: ModelStructure) -> int:
    """Return how much of an embedding is rounded together. A block's largest layer needs that room anyway."""
    return max(WEIGHTS_AT_ONCE, *(prod(structure.shapes[f"{name}.weight"]) for name in structure.linear), 0)


def calibrate_embeddings(data: CalibrationSet, plan: QuantPlan, dtype: torch.dtype) -> Tensors:
    """Return the parameters of whichever are quantized, any smoothed norm and any `ROUNDED_EMBEDDING`."""
    found, structure, spill = Tensors(), data.model.structure, data.model.context.memory.spill
    keys = (f"{name}.weight" for name in plan.assignment.of_role("embedding"))
    for key in (key for key in keys if key not in structure.ties):
        height, width = structure.shapes[key]
        at_once = max(1, weights_at_once(structure) // width)
        together = grid_of(plan.assignment.schemes[key]).rounded_together
        smoothing = HeadSmoothing.of(data, key) if plan.smooths_head else None
        found |= {name: x.to(dtype) for name, x in smoothing.norm.items()} if smoothing else {}
        factor = embedding_factor(key, width, data.sensitivity, data.model.context, together, smoothing)
        parts = [slice(start, start + at_once) for start in range(0, height, at_once)]
        work = partial(_calibrate_rows, data.model, key, plan, dtype, factor, smoothing)
        for rows, made in zip(parts, collectives.shared(work, parts), strict=True):
            for name, x in made.items():
                if name not in found:
                    found[name] = spill.empty((height, x.shape[1]), x.dtype)
                found[name][rows] = x.to(HOST)
    return found


def _calibrate_rows(
    model: LanguageModel,
    key: str,
    plan: QuantPlan,
    dtype: torch.dtype,
    factor: Factor,
    smoothing: HeadSmoothing | None,
    rows: slice,
) -> Tensors:
    original, grid = model.module.get_parameter(key), grid_of(plan.assignment.schemes[key])
    part, name = original[rows].to(model.context.device, torch.float32), key.removesuffix(".weight")
    part = smoothing.stretched(part) if smoothing else part
    weight, params = round_rows(part[None], factor, grid, not plan.positive_scales, model.context.solver)
    made = {f"{name}.weight_rounding.{part}": x for part, x in stored_params("weight", params).items()}
    made[key] = cast_keeping_codes(weight, dtype, grid, params)
    if name == model.structure.embedding:
        made[ROUNDED_EMBEDDING] = grid.encode(weight, params).dequantize(original.dtype)
    return made


def for_each_use(tensors: Tensors, structure: ModelStructure) -> Tensors:
    """Return the tensors, with the embedding's also under the name of a head that is tied to it."""
    if f"{structure.head}.weight" not in structure.ties:
        return tensors
    own = {key: x for key, x in tensors.items() if key.startswith(f"{structure.embedding}.")}
    return tensors | {structure.head + key.removeprefix(structure.embedding): x for key, x in own.items()}
