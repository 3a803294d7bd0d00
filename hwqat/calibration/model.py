"""`quant.init=calibrated`: taking a model through calibration, with one block on the device at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hwqat.calibration.block import calibrate_block, search_scales
from hwqat.calibration.block_sequence import PROBE_TOKENS, BlockSequence, Call, Inputs, probe_of
from hwqat.calibration.copies import fp32_copy
from hwqat.calibration.embeddings import EMBEDDING, calibrate_embeddings, cast_keeping_codes, put_tables
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.experts import calibrate_experts
from hwqat.calibration.sensitivity import Sensitivity, measure_sensitivity
from hwqat.calibration.writing import put_values
from hwqat.layers.fixed_codes import FixedCodesLinear
from hwqat.layers.lora import base_layer
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import WeightRounding, weight_rounding
from hwqat.layers.replacing import holding
from hwqat.memory.spill import NO_SPILL, ActivationStore
from hwqat.models.prediction import LanguageModel
from hwqat.output.report import Experts
from hwqat.output.stage_cache import NO_STAGES, Stages, Tensors
from hwqat.plan_log import PlanLog
from hwqat.terminal import say

PHRASE = 8  # tokens
LEAST_PHRASES = 64  # fitted to fewer, a model is worse on other text than plain rounding is


@dataclass(frozen=True)
class CalibrationSet:
    """The float model on the calibration data. Without a chain, nothing is known but its weights."""

    original: LanguageModel
    batches: Sequence[Inputs]
    chain: BlockSequence | None
    sensitivity: Sensitivity
    shelf: ActivationStore
    """An empty one. Activations wait on its like."""

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        original: LanguageModel,
        batches: Sequence[Inputs],
        log: PlanLog,
        stages: Stages = NO_STAGES,
        spills_activations: bool = False,
        holds_blocks: bool = False,
    ) -> "CalibrationSet":
        context = original.context
        shelf = ActivationStore(context.device, context.spill if spills_activations else NO_SPILL)
        if _distinct_phrases(batches) < LEAST_PHRASES:
            cause = "The data has too little that differs"
        elif chain := BlockSequence.of(original, batches):
            found = stages.once(
                "sensitivity", lambda: measure_sensitivity(chain, batches, holds_blocks).flat()
            )
            return cls(original, batches, chain, Sensitivity.from_flat(found), shelf)
        else:
            cause = "This model's blocks do not form a plain chain"
        log.note(f"{cause}, so calibration only searches the scales.")
        return cls(original, batches, None, Sensitivity(0), shelf)

    def calls(self) -> list[tuple[Call, ...]]:
        """For each block, a probe's and then each batch's. They lack their inputs."""
        batches = probe_of(self.batches[0]), *self.batches
        recorded = map(self.chain.calls, batches) if self.chain else ()
        bare = ([replace(one, hidden=torch.empty(0)) for one in own] for own in recorded)
        return list(zip(*bare, strict=True))

    def first_states(self, embedding: Tensor | None = None) -> ActivationStore:
        """What the first block is given, with those values in the embedding."""
        states = map(self.chain.first_state, self.batches) if self.chain else ()
        with holding(
            self.original.module.get_submodule(self.original.structure.embedding), "weight", embedding
        ):
            return self.shelf.like(hidden.float() for hidden in states)


@torch.no_grad()
def calibrate_model(
    model: Any, study: CalibrationSet, stages: Stages = NO_STAGES, adopt: bool = False
) -> Experts:
    """Rewrite the tables and blocks of the prepared `model`, which may be sharded, wrapped or on the host.

    The ranks share the work, which is done on copies of the float model's. What `stages` hold is not done
    again. With `adopt` the model takes their tensors in place of its own, and copies none.
    """
    with study.original.context.timing("calibrating"):
        return _calibrate_model(model, study, stages, adopt)


def _calibrate_model(model: Any, study: CalibrationSet, stages: Stages, adopt: bool) -> Experts:
    original, names = study.original, study.original.structure.blocks
    tables = stages.once("tables", lambda: calibrate_embeddings(model, original, study.sensitivity))
    put_tables(model, original, tables, adopt)
    done, states, experts = _finished_blocks(study, stages)
    for name, values in zip(names, done, strict=False):
        _put_block(model.get_submodule(name), values, adopt)
    if done:
        say(f"{len(done)} of {len(names)} blocks are calibrated already")
    calls = study.calls()
    exact, drifted = states or (study.first_states(), study.first_states(tables.get(EMBEDDING)))
    del states, tables
    with original.context.blockwise("Calibrating", len(names), len(done)) as advance:
        for place in range(len(done), len(names)):
            target = model.get_submodule(names[place])
            work = _working_copy(original.module.get_submodule(names[place]), target, original.context.device)
            if calls:
                exact, drifted, own = _calibrate(work, names[place], calls[place], exact, drifted, study)
            else:
                search_scales(work)
                own = calibrate_experts(work, lambda: None, original.context)
            experts += own
            _put_block(target, stages.keep(f"block_{place}", _values(work, target)), adopt)
            del work
            batches = {str(number): x for number, x in enumerate([*exact.stored, *drifted.stored])}
            stages.keep(
                "states", batches | {"counts": torch.tensor([place + 1, experts.total, experts.unreached])}
            )
            del batches
            advance()
    return experts


def _finished_blocks(
    study: CalibrationSet, stages: Stages
) -> tuple[list[Tensors], tuple[ActivationStore, ActivationStore] | None, Experts]:
    """And the hidden states after them, in the float model and in the quantized one, and their experts."""
    if (states := stages.recall("states")) is None:
        return [], None, Experts()
    count, total, unreached = states.pop("counts").tolist()
    recalled = [stages.recall(f"block_{place}") for place in range(count)]
    if len(blocks := [one for one in recalled if one is not None]) < len(recalled):
        return [], None, Experts()

    def shelf(numbers: range) -> ActivationStore:  # a matmul may round otherwise at a file's alignment
        return study.shelf.like(states[str(number)].clone() for number in numbers)

    half = len(states) // 2
    return (
        blocks,
        (shelf(range(half)), shelf(range(half, 2 * half))),
        Experts(total=total, unreached=unreached),
    )


def _calibrate(
    work: nn.Module,
    name: str,
    calls: Sequence[Call],
    exact: ActivationStore,
    drifted: ActivationStore,
    study: CalibrationSet,
) -> tuple[ActivationStore, ActivationStore, Experts]:
    found, context = study.sensitivity, study.original.context
    layers = {f"{inner}.weight": layer for inner, layer in work.named_modules(prefix=name)}
    guides = {
        layers[key]: ErrorWeights(found.tokens[key], found.outputs[key])
        for key in layers.keys() & found.tokens
    }
    probe = calls[0].given(exact.stored[0][:1, :PROBE_TOKENS], context.device)
    stored = study.original.module.config.dtype
    return calibrate_block(work, probe, calls[1:], exact, drifted, guides, context, stored)


def _distinct_phrases(batches: Sequence[Inputs]) -> int:
    rows = (row for inputs in batches for row in inputs["input_ids"].tolist())
    return len({tuple(row[max(0, end - PHRASE) : end]) for row in rows for end in range(1, len(row) + 1)})


def _working_copy(block: nn.Module, target: nn.Module, device: torch.device) -> nn.Module:
    """`block` in fp32, with QAT layers and fits for experts wherever `target` has them."""
    work = fp32_copy(block, device)
    for name, module in list(work.named_modules()):
        if isinstance(wanted := base_layer(target.get_submodule(name)), QatLinear):
            layer = QatLinear(module, wanted.kernels, wanted.turned)
            layer.add_fit(wanted.positive_scales)
            layer.enabled = False
            work.set_submodule(name, layer)
        elif (theirs := weight_rounding(wanted)) and any(map(theirs.fit, theirs.kernels)):
            rounding = WeightRounding(module, theirs.kernels, theirs.transposed)
            rounding.enabled = False
            for attribute in theirs.kernels:
                rounding.add_fit(attribute, module.get_parameter(attribute), theirs.positive_scales)
    return work


def _values(work: nn.Module, target: nn.Module) -> Tensors:
    """What `target` is to hold, by its parameters' names and in their dtypes."""
    found = Tensors()
    for name, module in work.named_modules():
        layer, own = base_layer(target.get_submodule(name)), module.named_parameters(recurse=False)
        fit = module.fit() if isinstance(module, QatLinear) else None
        values = fit.parts() if fit else {}
        for attribute, value in ((one, x) for one, x in own if one not in values):
            if attribute == "weight" and isinstance(layer, FixedCodesLinear):
                values["codes"] = layer.packed(value, fit)
                continue
            dtype = getattr(layer, attribute).dtype
            if attribute == "weight" and isinstance(module, QatLinear):
                value = cast_keeping_codes(value, dtype, module.quantized, module.turn)
            elif (rounding := weight_rounding(module)) and attribute in rounding.kernels:
                value = _stack_in_own_cells(rounding, attribute, value, dtype)
            values[attribute] = value.to(dtype)
        found |= {f"{name}.{attribute}": value for attribute, value in values.items()}
    return found


def _stack_in_own_cells(rounding: WeightRounding, name: str, stack: Tensor, dtype: torch.dtype) -> Tensor:
    matrices = rounding.oriented(name, stack)
    encode = partial(rounding.kernels[name].grid.encode, params=rounding.fit(name))
    narrow = cast_keeping_codes(matrices.flatten(0, 1), dtype, encode)
    return rounding.oriented(name, narrow.view(matrices.shape)).contiguous()


def _put_block(target: nn.Module, values: Tensors, adopt: bool) -> None:
    by_module: dict[str, Tensors] = {}
    for key, value in values.items():
        name, _, attribute = key.rpartition(".")
        by_module.setdefault(name, {})[attribute] = value
    for name, own in by_module.items():
        put_values(base_layer(target.get_submodule(name)), own, adopt)
