"""The stages that quantize without training: plain rounding, the bit allocation and calibration."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hwqat.budget.allocation import allocate, allocated
from hwqat.calibration import model as calibration
from hwqat.calibration.batches import calibration_batches
from hwqat.calibration.calibration_set import CalibrationSet
from hwqat.calibration.model import CalibratedPart
from hwqat.data.splits import Splits
from hwqat.errors import RunError, UserError, is_machine_failure
from hwqat.models.prediction import LanguageModel
from hwqat.models.prepare import load_calibration
from hwqat.output.report import BitAllocation, Experts
from hwqat.output.stage_cache import StageCache
from hwqat.pipeline.measuring import Candidate, Reference, candidate, scores_users_rows
from hwqat.pipeline.run import Lazy, Run
from hwqat.targets.saving import Saved
from hwqat.terminal import say

Calibration = Lazy[list[CalibratedPart]]


def measure_sensitivity(run: Run, data: Splits) -> CalibrationSet:
    """Return the calibration data, with how much each layer's errors on it move the float predictions."""
    source = run.setup.source
    batches = calibration_batches(data.calibration, run.setup.calibration_tokens, source.context_length)
    model = LanguageModel(source.float_model(run.weights(), source.dtype), source, run.context)
    with run.context.stage("weighing"):
        return CalibrationSet.of(model, batches, run.plan.log, _cache_for_data(run, data))


def allocate_bits(run: Run, data: Splits, sensitivity: Lazy[CalibrationSet]) -> Run:
    """Return the run with the schemes that its size budget is best spent on, if it has a budget."""
    budget, quant = run.plan.budget, run.setup.quant
    if not (budget and quant):
        return run
    signed = not quant.positive_scales

    def write(_: Path) -> dict[str, Any]:
        with run.context.stage("budgeting"):
            return allocate(sensitivity(), budget, signed, _cache_for_data(run, data)).model_dump()

    cache = _cache_for_data(run, data).given(
        budget.bytes, budget.fixed_bytes, repr(budget.choices), _formats(run)
    )
    allocation = run.allocation or BitAllocation(**cache.once("allocation", write).record)
    quant = allocated(quant, budget, allocation, run.plan.log)
    say(f"The budget goes to {quant.assignment}")
    return replace(run, setup=replace(run.setup, quant=quant), allocation=allocation)


def round_to_nearest(run: Run, reference: Reference) -> Candidate:
    """Round the float model plainly. This also shows, before the long work, that the format can hold it."""

    def make(folder: Path) -> tuple[Saved, dict[str, Any]]:
        say("Measuring round-to-nearest")
        source = run.setup.source
        try:
            return run.setup.save(source.float_model(run.weights(), source.dtype), folder), {}
        except (RunError, UserError, AttributeError) as error:
            if is_machine_failure(error):
                raise
            cause = f"The saved format cannot hold {source.name} quantized: {error}"
            raise UserError(f"{cause}\nIf a layer is named, quant.skip leaves it in float.") from error

    keep = partial(run.cache.given(_formats(run)).once, "rounded", lasting=True)
    return candidate(run, reference, keep, make, validates=scores_users_rows(run))


def calibrate(run: Run, data: Splits, sensitivity: Lazy[CalibrationSet]) -> list[CalibratedPart]:
    """Return the calibrated embeddings and blocks, whose tensors lie in the cache."""
    if not (run.setup.quant and run.setup.calibration_tokens):
        return []
    with run.context.stage("calibrating"):
        found = list(
            calibration.calibrate(
                sensitivity(), run.setup.quant, run.setup.calibrated_dtype, _cache_for_codes(run, data)
            )
        )
        sensitivity.release()
    return found


def save_calibrated(run: Run, reference: Reference, data: Splits, parts: Calibration) -> Candidate:
    def make(folder: Path) -> tuple[Saved, dict[str, Any]]:
        model = run.setup.on_host(run.weights())
        for part in parts():
            load_calibration(model, part.tensors, adopt=True)
        say("Measuring the calibrated model")
        facts = {"experts": sum((part.experts for part in parts()), Experts())}
        if not run.plan.training:  # or their files would stay mapped while the model is measured
            parts.release()
        return run.setup.save(model, folder), facts

    return candidate(
        run, reference, partial(_cache_for_codes(run, data).once, "calibrated", lasting=True), make
    )


def _cache_for_data(run: Run, data: Splits) -> StageCache:
    return run.cache.given(data.calibration.checksum, run.setup.calibration_tokens)


def _cache_for_codes(run: Run, data: Splits) -> StageCache:
    return _cache_for_data(run, data).given(_formats(run), str(run.setup.calibrated_dtype))


def _formats(run: Run) -> object:
    """Return all that says how each weight is quantized and stored."""
    quant = run.setup.quant
    assert quant is not None
    return quant.assignment.record(), list(quant.assignment.schemes), quant.positive_scales
