"""The stages that make a model. Each takes values and returns values; `ModelJob.run` has their order.

On several ranks all of them measure the same rows, and so keep in step.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hwqat.budget.allocation import allot
from hwqat.calibration.batches import calibration_batches
from hwqat.calibration.model import CalibrationSet
from hwqat.data.samples import Corpus, Sample
from hwqat.data.splits import Splits
from hwqat.distributed import collectives
from hwqat.errors import RunError, UserError, is_machine_failure
from hwqat.evaluation.continuations import continuations
from hwqat.evaluation.perplexity import score, score_float
from hwqat.inference.model import frozen_dtype, inference_model, visiting_float_model
from hwqat.inference.self_text import write_self_text
from hwqat.kernels.device import HOST
from hwqat.layers.visiting import place_for_visits
from hwqat.models.prediction import LanguageModel
from hwqat.models.weights import Weights
from hwqat.output.report import BitAllocation, Continuation
from hwqat.output.stage_cache import NO_STAGES, Stages
from hwqat.pipeline.baseline import Baseline, Measured
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import Saved, read_weights, save_model
from hwqat.terminal import say


def float_model(setup: ModelSetup, weights: Weights) -> LanguageModel:
    setup.context.backend.release_memory()
    if setup.placement.visits:
        return visiting_float_model(setup.source, weights, setup.context)
    dtype = frozen_dtype(setup.source, setup.context)
    sharding = None if setup.placement.whole_on_each_rank else setup.sharding
    return ModelSetup(setup.source, setup.context, dtype, sharding, frozen=True).build(weights)


def self_text(model: LanguageModel, setup: ModelSetup, data: Splits, seed: int, kept: Stages) -> Corpus:
    def write() -> dict[str, torch.Tensor]:
        rows = write_self_text(model, setup.source.tokenizer, data, seed, setup.placement.cache_bytes)
        return {str(number): torch.tensor(row.table[0]) for number, row in enumerate(rows)}

    if not (data.self_rows or data.self_eval_rows or data.self_validation_rows):
        return Corpus()
    with setup.context.timing("writing"):
        rows = kept.once("self", write)
    return Corpus(Sample.of(rows[str(number)].tolist()) for number in range(len(rows)))


def measure_float(model: LanguageModel, source: ModelSource, data: Splits, samples: int) -> Baseline:
    say("Measuring the float model")
    with model.context.timing("measuring"):
        scored = score_float(model, data.held_out, source.structure.parameters * source.dtype.itemsize)
        spare = score_float(model, data.validation, 0, scored[1][0])[1] if len(data.validation) else []
        texts = [text for _, text in continuations(model, source, data.held_out, samples)]
    return Baseline(*scored, texts, spare)


def save_rounded(setup: ModelSetup, weights: Weights, folder: Path) -> Saved:
    """Plain rounding takes the result's whole way, which shows before training that the format holds it."""
    assert setup.quant is not None
    source, plain = setup.source, replace(setup.quant, calibration_tokens=0)
    rounding = ModelSetup(source, setup.context, source.dtype, quant=plain)
    try:
        return save(rounding.on_host(weights), rounding, folder)
    except (RunError, UserError, AttributeError) as error:
        if is_machine_failure(error):
            raise
        advice = "If a layer is named, quant.skip leaves it in float."
        raise UserError(f"The saved format cannot hold {source.name} quantized: {error}\n{advice}") from error


def study(
    setup: ModelSetup, weights: Weights, data: Corpus, log: PlanLog, kept: Stages = NO_STAGES
) -> CalibrationSet:
    source, batches = (
        setup.source,
        calibration_batches(data, setup.calibration_tokens, setup.source.context_length),
    )
    original = LanguageModel(source.float_model(weights, source.dtype), source, setup.context)
    with setup.context.timing("weighing"):
        place = setup.placement
        return CalibrationSet.of(original, batches, log, kept, place.spills_activations, place.holds_blocks)


def spend_budget(setup: ModelSetup, study: CalibrationSet, kept: Stages) -> BitAllocation:
    assert setup.quant is not None
    assert setup.quant.budget is not None
    if record := kept.recall_record("allotment"):
        return BitAllocation.model_validate(record)
    with setup.context.timing("budgeting"):
        own = allot(study, setup.quant.budget, not setup.quant.positive_scales)
    allotment = collectives.gather(own)[0]  # the ranks' arithmetic may differ, and they must agree
    kept.keep_record("allotment", allotment.model_dump())
    return allotment


def save(model: Any, setup: ModelSetup, folder: Path) -> Saved:
    assignment = setup.quant.assignment if setup.quant else None
    setup.context.backend.release_memory()
    with setup.context.timing("saving"):
        return save_model(model, setup.source, assignment, setup.source.tokenizer, folder)


def reopen(folder: Path, setup: ModelSetup, measured: Measured) -> Saved:
    source = ModelSource(str(folder), setup.source.trust_remote_code)
    return Saved(source, read_weights(source), measured.layers, measured.quantized_share)


def measure(
    saved: Saved, setup: ModelSetup, start: Baseline | None, data: Splits | None, write: bool
) -> Measured:
    """`write`: it also continues the rows that the float model did."""
    sizes = Measured(layers=saved.layers, quantized_share=saved.quantized_share)
    if not (start and data):
        return sizes
    with setup.context.timing("measuring"):
        return sizes.model_copy(update=_measured(saved, setup, start, data, write))


def _measured(saved: Saved, setup: ModelSetup, start: Baseline, data: Splits, write: bool) -> dict[str, Any]:
    setup.context.backend.release_memory()
    model, rows = _reopened(saved, setup), data.held_out
    setup.context.backend.release_memory()
    found: dict[str, Any] = {"score": score(model, rows, saved.bytes, start.predictions)}
    if start.spare_predictions:
        found["spare_kl"] = score(model, data.validation, 0, start.spare_predictions).kl
    return found | {"samples": _samples(model, setup, start, data) if write else []}


def with_samples(
    measured: Measured, saved: Saved, setup: ModelSetup, start: Baseline | None, data: Splits | None
) -> Measured:
    """Of a model that is scored already."""
    if not (start and start.texts and data):
        return measured
    with setup.context.timing("measuring"):
        return measured.model_copy(update={"samples": _samples(_reopened(saved, setup), setup, start, data)})


def _samples(model: LanguageModel, setup: ModelSetup, start: Baseline, data: Splits) -> list[Continuation]:
    texts = zip(
        continuations(model, setup.source, data.held_out, len(start.texts)), start.texts, strict=False
    )
    return [Continuation(prompt=prompt, before=old, after=new) for (prompt, new), old in texts]


def stop_at(model: Any, turn_ends: Iterable[int], log: PlanLog, tokenizer: Any) -> None:
    """Make generation stop at the tokens that the model has learnt to end its turns with."""
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else stops or []
    if new := sorted(set(turn_ends) - set(stops)):
        model.generation_config = copy.deepcopy(model.generation_config)
        model.generation_config.eos_token_id = [*new, *stops]
        names = " and ".join(tokenizer.convert_ids_to_tokens(new))
        log.note(f"The model learns to end its turns with {names}, which is added to its eos_token_id.")


def _reopened(saved: Saved, setup: ModelSetup) -> LanguageModel:
    context = setup.context
    visits = setup.placement.visits and context.device != HOST  # on a CPU, a packed model is in the spill
    model = inference_model(
        saved.source, saved.weights, context, shardable=visits or setup.sharding is not None
    )
    if setup.sharding:
        setup.sharding.scatter(model.module, model.structure, {})
    elif visits:
        place_for_visits(model.module, model.structure.blocks, context.device, widen=False)
    return model
