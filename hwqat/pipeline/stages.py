"""The stages that make a model. Each takes values and returns values; `ModelJob.run` has their order.

On several ranks all of them measure the same rows, and so keep in step.
"""

from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hwqat.calibration.model import TOKENS_AT_ONCE, calibrate_model
from hwqat.data.samples import Corpus
from hwqat.data.splits import Splits
from hwqat.errors import RunError, UserError
from hwqat.evaluation.continuations import continuations
from hwqat.evaluation.perplexity import score, score_float, scored_tokens
from hwqat.models.inference import frozen_dtype, inference_model
from hwqat.models.prediction import LanguageModel
from hwqat.models.source import ModelSource
from hwqat.models.weights import Weights
from hwqat.output.atomic import scratch
from hwqat.output.report import Continuation, Quality, Results
from hwqat.pipeline.baseline import Baseline
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.targets.saving import Saved, save_model
from hwqat.terminal import say

CALIBRATION_ROW_LENGTH = 256
NO_GAP = 1e-7  # a KL that fp32 cannot tell from zero


def float_model(setup: ModelSetup, weights: Weights) -> LanguageModel:
    dtype = frozen_dtype(setup.source, setup.context)
    return ModelSetup(setup.source, setup.context, dtype, setup.sharding, frozen=True).build(weights)


def measure_float(model: LanguageModel, source: ModelSource, rows: Corpus, samples: int) -> Baseline:
    say("Measuring the float model")
    scored = score_float(model, rows, source.structure.parameters * source.dtype.itemsize)
    return Baseline(*scored, [text for _, text in continuations(model, source, rows, samples)])


def measure_rounded(setup: ModelSetup, weights: Weights, start: Baseline, rows: Corpus, at: Path) -> Baseline:
    """Plain rounding takes the result's whole way, which shows before training that the format holds it."""
    say("Measuring round-to-nearest")
    assert setup.quant is not None
    source, plain = setup.source, replace(setup.quant, calibration_tokens=0)
    model = ModelSetup(source, setup.context, source.dtype, quant=plain).on_host(weights)
    try:
        with scratch(at) as folder:
            saved = save_model(model, source, plain.assignment, source.tokenizer, folder)
            rounded = score(_reopened(saved, setup), rows, saved.bytes, start.predictions)
    except (RunError, UserError, AttributeError) as error:
        advice = "If a layer is named, quant.skip leaves it in float."
        raise UserError(f"The saved format cannot hold {source.name} quantized: {error}\n{advice}") from error
    return replace(start, rounded_score=rounded)


def calibrate(model: Any, setup: ModelSetup, weights: Weights, data: Corpus, log: PlanLog) -> None:
    """On samples from all over the data, joined and cut into equal rows so that no padding is measured."""
    source, tokens = setup.source, setup.calibration_tokens
    stream = np.concatenate([data[index].table[0] for index in data.spread(tokens, len(data))])
    length = min(CALIBRATION_ROW_LENGTH, source.context_length or CALIBRATION_ROW_LENGTH, len(stream))
    count = min(len(stream) // length, ceil(tokens / length))
    ids = torch.from_numpy(stream[: count * length]).long().view(count, length)
    batches = [{"input_ids": some} for some in ids.split(max(1, TOKENS_AT_ONCE // length))]
    original = LanguageModel(source.float_model(weights, source.dtype), source, setup.context)
    calibrate_model(model, original, batches, log)


def save(model: Any, setup: ModelSetup, folder: Path) -> Saved:
    say("Saving the model and loading it back")
    assignment = setup.quant.assignment if setup.quant else None
    return save_model(model, setup.source, assignment, setup.source.tokenizer, folder)


def measure_result(saved: Saved, setup: ModelSetup, start: Baseline, data: Splits, imitates: bool) -> Results:
    """`imitates`: the run stayed like the float model, so it may claim to have recovered rounding's KL."""
    model, rows = _reopened(saved, setup), data.held_out
    result = score(model, rows, saved.bytes, start.predictions)
    ptq = start.rounded_score or (result if setup.quant else None)
    scores: dict[str, Any] = {"float": start.float_score, "ptq": ptq, "result": result}
    if imitates and ptq and ptq.kl is not None and result.kl is not None:
        scores["recovered"] = 1 - result.kl / ptq.kl if ptq.kl > NO_GAP else "undefined"
    quality = Quality(data=data.description, tokens=scored_tokens(rows), **scores)
    texts = zip(continuations(model, setup.source, rows, len(start.texts)), start.texts, strict=True)
    samples = [Continuation(prompt=prompt, before=before, after=after) for (prompt, after), before in texts]
    return Results(quality=quality, samples=samples or None)


def _reopened(saved: Saved, setup: ModelSetup) -> LanguageModel:
    model = inference_model(saved.source, saved.weights, setup.context, shardable=setup.sharding is not None)
    if setup.sharding:
        setup.sharding.scatter(model.module, model.structure, {})
    return model
