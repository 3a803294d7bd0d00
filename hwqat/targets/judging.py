"""Running a written model in its own runtime, beside the model that it was written from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hwqat.backend.discovery import select
from hwqat.errors import RunError, UserError, is_machine_failure
from hwqat.inference.model import inference_model
from hwqat.kernels.activation_quantizers import ActivationQuantizer
from hwqat.kernels.device import DeviceContext
from hwqat.layers.streaming import stream_blocks
from hwqat.memory.spill import Spill
from hwqat.models.weights import Weights
from hwqat.plan_log import PlanLog
from hwqat.sources.generation_settings import listed
from hwqat.sources.source import ModelSource
from hwqat.targets.converting import is_exact
from hwqat.targets.probe import Predicted, Probe
from hwqat.targets.target import Target

SLACK = 8  # times the KL that rounding alone causes here
LEAST_KL = 1e-9  # what fp32 can tell
APPROXIMATE_KL = 0.05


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
    stops = listed(target.generation_config(held).eos_token_id)
    probe = Probe.of(source.tokenizer, source.vocabulary, target.probe_length, stops)
    found, spill = _run(target, path, probe), Spill(path.parent if target.is_file else path)
    if found.unstopped:
        names = ", ".join(source.tokenizer.convert_ids_to_tokens(found.unstopped))
        raise RunError(f"{found.runtime} does not end an answer at {names}, so the export is not kept.")

    def ours(weights: Weights) -> Tensor:
        return probe.predictions(_reference(source, weights, spill))

    if found.log_probabilities is None:
        lines = [f"{found.runtime} takes it."]
        if changes:
            kl = _kl(ours(weights), ours(held)).mean()
            measured = f"In hwqat's own arithmetic, the KL between the two is {kl:.2g}."
            lines.append(f"The runtime {changes}. {measured}")
        return Verdict(found.runtime, lines + found.remarks)
    theirs, expected = found.log_probabilities[:, : source.vocabulary], ours(held)
    rounded = _predictions_when_rounded(target, source, held, spill, probe, found.rounds_states)
    gap, explained = _kl(expected, theirs), _kl(expected, rounded.where(theirs.isfinite(), -torch.inf))
    # The median, because a rounding may send a token to another expert.
    for where, own, usual in zip(("start", "end"), gap.chunk(2), explained.chunk(2), strict=True):
        most = max(SLACK * float(usual.median()), APPROXIMATE_KL if found.is_approximate else LEAST_KL)
        if not (own.isfinite().all() and own.median() <= most):
            raise RunError(
                f"{found.runtime} computes another model from the export, so it is not kept. At the {where} "
                f"of {len(probe.ids):,} tokens its KL from the source is {own.median():.3g}, and rounding "
                f"explains up to {most:.3g}."
            )
    lines = [f"{found.runtime} ran it, at a KL of {gap.mean():.2g} from its source."]
    if changes:
        kl = _kl(ours(weights), theirs).mean()
        lines = [f"{found.runtime} ran it. It {changes}, and the KL between the two is {kl:.2g}."]
    return Verdict(found.runtime, lines + found.remarks + target.judge_companions(held, path))


def _run(target: Target, path: Path, probe: Probe) -> Predicted:
    try:
        return target.run(path, probe)
    except Exception as error:
        if is_machine_failure(error):
            raise
        cause = error if isinstance(error, RunError | UserError) else f"{type(error).__name__}: {error}"
        raise RunError(f"The export does not run in its runtime, so it is not kept. {cause}") from error


def _changes(weights: Weights, held: Weights) -> str:
    if not (weights.assignment and held.assignment):
        return ""
    pairs = zip(weights.assignment.schemes.values(), held.assignment.schemes.values(), strict=True)
    differs = {
        "activations": weights.assignment.activations != held.assignment.activations
        or any(ActivationQuantizer.of(old) != ActivationQuantizer.of(new) for old, new in pairs),
        "keys and values": weights.assignment.kv_cache != held.assignment.kv_cache,
        "some scales": not is_exact(weights, held),
    }
    kinds = [kind for kind in differs if differs[kind]]
    return f"rounds {' and '.join(kinds)} otherwise than the source does" if kinds else ""


def _reference(source: ModelSource, weights: Weights, spill: Spill) -> Any:
    """Return the model in the reference arithmetic and in fp32, with quantized layers packed."""
    context = DeviceContext.open(select("cpu"), PlanLog(), "fp32", native=False)
    if weights.assignment:
        return inference_model(
            source, weights, replace(context, memory=replace(context.memory, spill=spill))
        ).module
    model = weights.assemble(torch.float32, spill=spill, widen_blocks=False)
    stream_blocks(model, source.structure.blocks, context.device, widen=True)
    return model


def _predictions_when_rounded(
    target: Target, source: ModelSource, held: Weights, spill: Spill, probe: Probe, rounds_states: bool
) -> Tensor:
    """Return the predictions under rounding errors of the size that the runtime makes, which are others."""
    if own := held.assignment:
        rounding = {one: kind for one in set(own.schemes.values()) if (kind := target.activations(one))}
        held = replace(held, assignment=replace(own, activations=rounding))
    structure, model = source.structure, _reference(source, held, spill)
    stacks = [key.rpartition(".")[0] for key in structure.experts]
    names = dict.fromkeys(
        [*structure.linear, *stacks, structure.head, *(structure.blocks if rounds_states else ())]
    )
    # Even of an fp32 model, runtimes keep some things in fp16. Inputs of quantized products get int8.
    is_coarse = source.dtype == torch.bfloat16 or held.assignment or rounds_states
    with _with_noise(model, list(names), torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps / 2):
        return probe.predictions(model)


@contextmanager
def _with_noise(model: Any, names: list[str], size: float) -> Iterator[None]:
    """Give the inputs of the named modules relative errors of that size."""
    chance = torch.Generator().manual_seed(0)

    def noisy(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (
            *(x * torch.empty_like(x).uniform_(1 - size, 1 + size, generator=chance) for x in args[:1]),
            *args[1:],
        )

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(noisy))
        yield


def _kl(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the KL at each place, taking the tokens that `theirs` tells as a sample of all."""
    is_told = ~theirs.isneginf()
    p, q = (one.double().exp() * is_told + 1e-30 for one in (ours, theirs))
    return (p * (p / q).log() - p + q).sum(-1) / torch.maximum(p.sum(-1), q.sum(-1))
