"""Which of a run's models it ships, and what it warns of."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from hwqat.evaluation.perplexity import scored_tokens
from hwqat.output.report import Quality, Stage
from hwqat.pipeline.measuring import Candidate, Measured, Reference
from hwqat.pipeline.run import RunPlan

NAMES = {
    "float": "the float model",
    "ptq": "plain rounding",
    "calibrated": "calibration",
    "trained": "training",
}
NO_GAP = 1e-7  # a KL that fp32 cannot tell from zero
# The ratios of two scores that a few thousand tokens cannot tell from 1. Where activations are rounded, the
# least change of a weight rounds them all anew, which moves a KL by about 2% either way.
KL_NOISE, PERPLEXITY_NOISE = 1.05, 1.02
TRAINING_SLACK = 1.01  # a short training gains less than the validation rows can resolve
PREFERENCE_SLACK = 2  # preference training lowers the likelihood even of the chosen responses
Models = Mapping[Stage, Measured]


def best(candidates: Mapping[Stage, Candidate]) -> Stage:
    """Return the last stage, unless an earlier one is closer to the float model on the validation rows."""
    kls = {stage: max(one.measured.validation_kl or 0, NO_GAP) for stage, one in candidates.items()}
    return min(reversed(kls), key=lambda stage: kls[stage] / (TRAINING_SLACK if stage == "trained" else 1))


def quality_of(plan: RunPlan, reference: Reference, models: Models, shipped: Stage) -> Quality | None:
    """Return the report's scores. Only a run that imitates may claim to have recovered rounding's KL."""
    if not (scores := {stage: one.score for stage, one in models.items() if one.score}):
        return None
    result, ptq = scores[shipped], scores.get("ptq")
    recovered: float | Literal["undefined"] | None = None
    if plan.imitates and ptq and ptq.kl is not None and result.kl is not None:
        recovered = 1 - result.kl / ptq.kl if ptq.kl > NO_GAP else "undefined"
    return Quality(
        data=reference.data.description,
        tokens=scored_tokens(reference.data.held_out),
        answers=len(reference.right) or None,
        float=reference.score,
        ptq=ptq,
        calibrated=scores.get("calibrated"),
        trained=None if shipped == "trained" else scores.get("trained"),
        result=result,
        shipped=shipped,
        recovered=recovered,
    )


def warnings(plan: RunPlan, models: Models, shipped: Stage, path: Path, quality: Quality | None) -> list[str]:
    """Return what went wrong in a run that finished. `path` has the weights that the runtime reads."""
    harm = _imitation_harm(plan, models, shipped) if plan.imitates else _learning_harm(plan, quality)
    found = list(filter(None, [" ".join(harm)]))
    if plan.setup.saves_adapter and shipped != "trained":
        found.append("The adapter is not saved, since it is not part of that model.")
    size = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
    if plan.budget and (over := size - plan.budget.bytes) > 0:
        found.append(
            f"{path} is {over:,} bytes over its budget. Lower the budget by that much, and report this fault."
        )
    return found


def _imitation_harm(plan: RunPlan, models: Models, shipped: Stage) -> Iterator[str]:
    kls = {stage: max(one.validation_kl or 0, NO_GAP) for stage, one in models.items()}
    if kls.get("calibrated", 0) > KL_NOISE * kls["ptq"]:
        yield (
            f"Calibration did harm: on the validation text its KL is {kls['calibrated']:.3g}, against plain "
            f"rounding's {kls['ptq']:.3g}. More varied data.train may help, and quant.init=rtn leaves it out."
        )
    if kls.get("trained", 0) > KL_NOISE * kls[shipped]:
        yield (
            f"Training did harm: on the validation text it ends at a KL of {kls['trained']:.3g}, against "
            f"{kls[shipped]:.3g} from {NAMES[shipped]}. {_advice(plan)}"
        )
    if kls[plan.stages[-1]] > KL_NOISE * kls[shipped]:
        yield f"So the saved model is the one from {NAMES[shipped]}."
    reported = {stage: one.score.kl for stage, one in models.items() if one.score and one.score.kl}
    closest = min(reported, key=reported.__getitem__, default=shipped)
    if reported.get(shipped, 0) > max(KL_NOISE * reported.get(closest, 0), NO_GAP):
        yield (
            f"The saved model was the best on the validation text, but on the report's text {NAMES[closest]} "
            "came closer. With more rows like the report's, in data.eval or data.train, the run can "
            "choose on those."
        )


def _learning_harm(plan: RunPlan, quality: Quality | None) -> Iterator[str]:
    """Yield a warning if the perplexity rose. Such a run means to change the model, so it ships it anyway."""
    if not (plan.training and quality):
        return
    starts = {"calibrated": quality.calibrated, "ptq": quality.ptq, "float": quality.float}
    stage, start = next((stage, score) for stage, score in starts.items() if score)
    if quality.result.perplexity > start.perplexity * (
        PREFERENCE_SLACK if plan.training.objective.pairs else PERPLEXITY_NOISE
    ):
        yield (
            f"Training did harm: the held-out perplexity is {quality.result.perplexity:.4g}, against "
            f"{start.perplexity:.4g} from {NAMES[stage]}. The saved model is the trained one. {_advice(plan)}"
        )


def _advice(plan: RunPlan) -> str:
    rate = (plan.training and plan.training.config.optimizer.lr) or 0
    return f"Lower optimizer.lr from {rate:g}, say to {rate / 10:g}, or train on more varied data."
