"""Which of a run's models it ships, and what it warns of."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from hwqat.budget.choices import Budget
from hwqat.config.schema import MakingConfig, TrainingConfig
from hwqat.output.report import Quality, Score
from hwqat.pipeline.baseline import Baseline, Measured

Stage = Literal["ptq", "calibrated", "trained"]
NAMES = {"float": "the float model", "ptq": "plain rounding", "calibrated": "calibration"}
NO_GAP = 1e-7  # a KL that fp32 cannot tell from zero
NOISE = 1.02  # a ratio of two scores that a few thousand tokens cannot tell from 1
PREFERENCE_SLACK = 2  # preference training lowers the likelihood even of the chosen responses


def best(models: Mapping[Stage, Measured]) -> Stage:
    """The latest, unless an earlier one is closer to the float model on spare text."""
    kls = {stage: one.spare_kl for stage, one in reversed(list(models.items())) if one.spare_kl is not None}
    return min(kls, key=lambda stage: max(kls[stage], NO_GAP), default=list(models)[-1])


def quality_of(
    models: Mapping[Stage, Measured], shipped: Stage, start: Baseline, data: str, tokens: int, imitates: bool
) -> Quality:
    """`imitates`: the run stayed like the float model, so it may claim to have recovered rounding's KL."""
    scores: dict[str, Score] = {stage: one.score for stage, one in models.items() if one.score}
    result, ptq = scores[shipped], scores.get("ptq")
    recovered: float | Literal["undefined"] | None = None
    if imitates and ptq and ptq.kl is not None and result.kl is not None:
        recovered = 1 - result.kl / ptq.kl if ptq.kl > NO_GAP else "undefined"
    return Quality(
        data=data,
        tokens=tokens,
        float=start.float_score,
        ptq=ptq,
        calibrated=scores.get("calibrated"),
        trained=None if shipped == "trained" else scores.get("trained"),
        result=result,
        shipped=shipped,
        recovered=recovered,
    )


def imitation_warnings(models: Mapping[Stage, Measured], shipped: Stage, config: MakingConfig) -> list[str]:
    kls, lines = {stage: one.spare_kl or 0.0 for stage, one in models.items()}, []
    if "calibrated" in kls and kls["calibrated"] > max(kls["ptq"], NO_GAP):
        lines.append(
            f"Calibration did harm: on spare text its KL is {kls['calibrated']:.3g}, against plain "
            f"rounding's {kls['ptq']:.3g}. More varied data.train may help, and quant.init=rtn leaves it out."
        )
    if "trained" in kls and shipped != "trained" and kls["trained"] <= NOISE * kls[shipped]:
        lines.append("Training gained nothing on spare text. More train.steps, or data of your own, may.")
    elif "trained" in kls and shipped != "trained":
        lines.append(
            f"Training did harm: on spare text it ends at a KL of {kls['trained']:.3g}, against "
            f"{kls[shipped]:.3g} from {NAMES[shipped]}. {_advice(config)}"
        )
    if shipped != list(models)[-1]:
        lines.append(f"So the saved model is the one from {NAMES[shipped]}.")
    reported = {stage: one.score.kl for stage, one in models.items() if one.score and one.score.kl}
    closest = min(reported, key=reported.__getitem__, default=shipped)
    if reported.get(shipped, 0) > max(NOISE * reported.get(closest, 0), NO_GAP):
        lines.append(
            "The saved model was the best on spare text, but on the report's text "
            f"{NAMES.get(closest, 'training')} came closer. With more rows like the report's, "
            "in data.eval or data.train, the run can choose on those."
        )
    return [" ".join(lines)] if lines else []


def learning_warnings(quality: Quality, config: MakingConfig, pairs: bool) -> list[str]:
    """Such a run means to change the model, so it ships what it trained."""
    starts = {"calibrated": quality.calibrated, "ptq": quality.ptq, "float": quality.float}
    stage, start = next((stage, score) for stage, score in starts.items() if score)
    if quality.result.perplexity <= start.perplexity * (PREFERENCE_SLACK if pairs else NOISE):
        return []
    return [
        f"Training did harm: the held-out perplexity is {quality.result.perplexity:.4g}, against "
        f"{start.perplexity:.4g} from {NAMES[stage]}. The saved model is the trained one. {_advice(config)}"
    ]


def size_warnings(path: Path, budget: Budget) -> list[str]:
    """`path` is the written model. The plan's count should leave nothing to warn of."""
    size = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
    if (over := size - budget.bytes) <= 0:
        return []
    return [
        f"{path} is {over:,} bytes over its budget. Lower the budget by that much, and report this fault."
    ]


def _advice(config: MakingConfig) -> str:
    assert isinstance(config, TrainingConfig)
    rate = config.optimizer.lr or 0
    return f"Lower optimizer.lr from {rate:g}, say to {rate / 10:g}, or train on more varied data."
