"""Running a written model in its own runtime, beside the model that it was written from."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from hwqat.backend.discovery import select
from hwqat.errors import RunError, UserError, is_machine_failure
from hwqat.inference.model import inference_model
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.reference import token_kl
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.converting import is_exact
from hwqat.targets.target import Target

TEXT = (
    "The harbour town woke before the sun did. Fishermen carried their nets down to the water, and the baker "
    "on the corner set out the first loaves of the day. By seven o'clock the market was full of people who "
    "had come to buy fish, bread and fruit, and to hear the news from the other side of the island. A ferry "
    "leaves for the mainland twice a day, and the crossing takes about two hours when the sea is calm. In "
    "winter, storms can keep it in port for a week, so most families store enough food to last until the "
    "weather improves. The school has 48 pupils and three teachers, one of whom also runs the library. Many "
    "of the young people leave to study in the city, but more of them come back than one might expect. They "
    "say that they miss the quiet, the long summer evenings and the sound of the waves at night."
)
TOKENS = 64
MOST_KL = 0.15  # the median; sound files stay under a third of it, though each runtime rounds in its own way
MOST_SHARE = 0.1  # of the KL between unrelated predictions, which is small if the model has learnt nothing


@dataclass(frozen=True)
class Verdict:
    checked_by: str | None
    lines: list[str]


@torch.no_grad()
def judge(target: Target, source: ModelSource, weights: Weights, held: Weights, path: Path) -> Verdict:
    """Raise unless the runtime computes what was written: `held`, its form of the source's `weights`."""
    changes = _changes(weights, held)
    if lack := target.missing_runtime():
        unmeasured = [f"The runtime {changes}."] if changes else []
        return Verdict(None, [f"It has not been run. {lack}", *unmeasured])
    length = min(TOKENS, source.context_length or TOKENS)
    spill = Spill(path.parent if target.is_file else path)
    ids = torch.tensor(source.tokenizer(TEXT).input_ids[:length]).clamp(max=source.vocabulary - 1)
    try:
        found = target.run(path, TEXT, ids)
    except Exception as error:
        if is_machine_failure(error):
            raise
        cause = error if isinstance(error, RunError | UserError) else f"{type(error).__name__}: {error}"
        raise RunError(f"The export does not run in its runtime, so it is not kept. {cause}") from error

    def ours(weights: Weights) -> Tensor:
        return _logits(source, weights, found.ids, spill)[found.first :][: len(theirs)]

    if found.logits is None:
        lines = [f"{found.runtime} takes it."]
        if changes:
            kl = _kl(*(_logits(source, one, ids, spill) for one in (weights, held))).mean()
            measured = f"In hwqat's own arithmetic, the KL between the two is {kl:.2g}."
            lines.append(f"The runtime {changes}. {measured}")
        return Verdict(found.runtime, lines)
    theirs = found.logits.float()[:, : source.vocabulary]
    expected = ours(held)
    gap, unrelated = _kl(expected, theirs), _kl(expected, expected.roll(1, 0)).median()
    if not (gap.isfinite().all() and gap.median() <= min(MOST_KL, MOST_SHARE * float(unrelated) + 1e-4)):
        raise RunError(
            f"{found.runtime} computes another model from the export, so it is not kept: "
            f"its KL from the source is {gap.mean():.3g}."
        )
    lines = [f"{found.runtime} ran it, at a KL of {gap.mean().clamp(min=0):.2g} from its source."]
    if changes:
        kl = _kl(ours(weights), theirs).mean()
        lines = [f"{found.runtime} ran it. It {changes}, and the KL between the two is {kl:.2g}."]
    if not found.ids.equal(ids):
        lines.append(f"{found.runtime} split the test text into other tokens than transformers does.")
    return Verdict(found.runtime, lines + target.judge_companions(held, path))


def _changes(weights: Weights, held: Weights) -> str:
    if not (weights.assignment and held.assignment):
        return ""
    pairs = zip(weights.assignment.schemes.values(), held.assignment.schemes.values(), strict=True)
    differs = {
        "activations": weights.assignment.activations != held.assignment.activations
        or any(old.activations != new.activations for old, new in pairs),
        "some scales": not is_exact(weights, held),
    }
    kinds = [kind for kind in differs if differs[kind]]
    return f"rounds {' and '.join(kinds)} otherwise than the source does" if kinds else ""


def _logits(source: ModelSource, weights: Weights, ids: Tensor, spill: Spill) -> Tensor:
    """Return the logits by the reference arithmetic, with quantized layers packed."""
    if weights.assignment:
        context = DeviceContext.open(select("cpu"), PlanLog(), "fp32", native=False)
        context = replace(context, memory=replace(context.memory, spill=spill))
        model = inference_model(source, weights, context).module
    else:
        model = weights.assemble(source.dtype)
    logits: Tensor = model(input_ids=ids[None], use_cache=False).logits[0]
    return logits.float()


def _kl(ours: Tensor, theirs: Tensor) -> Tensor:
    return token_kl(ours.log_softmax(-1), theirs.log_softmax(-1))
