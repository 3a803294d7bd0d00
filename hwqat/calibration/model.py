"""`quant.init=calibrated`: taking a model through calibration, with one block on the device at a time."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hwqat.calibration.block import Call, calibrate_block, hidden_of, search_scales
from hwqat.config.schema import Quantization
from hwqat.data.samples import Corpus
from hwqat.data.tokenizing import BLOCK_LENGTH
from hwqat.distributed.dtensors import keep_rows
from hwqat.errors import UserError
from hwqat.kernels.device import Plan
from hwqat.layers.qat_linear import QatLinear
from hwqat.models.source import ModelSource
from hwqat.pipeline.model_setup import Transform
from hwqat.terminal import progress
from hwqat.train.block_options import blocks

MIN_TOKENS = 8192
TOKENS_PER_INPUT = 4  # with fewer, compensation fits the sample and not the layer
ROW_LENGTH = 256
TOKENS_AT_ONCE = 1024
PROBE_TOKENS = 8


def initializing(config: Quantization, plan: Plan, obstacle: str | None = None) -> list[Transform]:
    """What follows `quantizing`, to ready the layers for `calibrate`. An `obstacle` rules that out."""
    if getattr(config, "start_step", 0):
        obstacle = "quant.start_step, whose float steps would undo it"
    if obstacle and config.init == "calibrated":
        raise UserError(f"quant.init=calibrated cannot work with {obstacle}. Use quant.init=rtn.")
    if obstacle or config.init == "rtn":
        if config.calibration_tokens:
            raise UserError("quant.calibration_tokens has no effect, because this run rounds to nearest.")
        plan.decisions["init"] = "round to nearest"
        return []

    def add_grids(model: nn.Module) -> None:
        for layer in _qat_layers(blocks(model)):
            layer.add_grid(config.positive_scales)
        plan.decisions["init"] = f"calibrated, on up to {wanted_tokens(model, config):,} tokens"

    return [add_grids]


def is_calibrated(model: nn.Module) -> bool:
    return any(layer.steps is not None for layer in _qat_layers([model]))


def wanted_tokens(model: nn.Module, config: Quantization) -> int:
    widest = max(layer.weight.shape[0 if layer.transposed else 1] for layer in _qat_layers([model]))
    return config.calibration_tokens or max(MIN_TOKENS, TOKENS_PER_INPUT * widest)


def wanted_rows(model: nn.Module, config: Quantization, length: int | None) -> int:
    """Of `self` data."""
    return ceil(wanted_tokens(model, config) / (length or BLOCK_LENGTH)) if is_calibrated(model) else 0


@torch.no_grad()
def calibrate(model: nn.Module, source: ModelSource, data: Corpus, config: Quantization, plan: Plan) -> None:
    """Rewrite the blocks of `model`, which has its grids and may be sharded, wrapped or on the host.

    The work is done on copies of the source's blocks. Every rank does all of it, and keeps its own rows.
    """
    original = source.load_float(source.dtype).eval()
    batches = _batches(data, wanted_tokens(model, config), source.context)
    returned = _block_output(original, batches[0][:1, :PROBE_TOKENS])
    if returned is None:
        plan.note("This model's blocks do not form a plain chain, so calibration only searches the scales.")
        for block, target in zip(blocks(original), blocks(model), strict=True):
            work = _working_copy(block, target).to(plan.device)
            search_scales(work)
            _write_back(work, target)
        return
    probes, *recorded = (
        _record(original, ids, returned) for ids in (batches[0][:1, :PROBE_TOKENS], *batches)
    )
    on_device = partial(_to_device, device=plan.device)
    exact = drifted = [on_device(calls[0]).hidden for calls in recorded]
    with progress("Calibrating", len(probes)) as advance:
        for index, (block, target) in enumerate(zip(blocks(original), blocks(model), strict=True)):
            work = _working_copy(block, target).to(plan.device)
            calls = [
                replace(on_device(batch[index]), hidden=x) for batch, x in zip(recorded, exact, strict=True)
            ]
            probe = replace(on_device(probes[index]), hidden=exact[0][:1, :PROBE_TOKENS].float())
            exact, drifted = calibrate_block(work, probe, calls, drifted, plan, source.dtype)
            _write_back(work, target)
            advance("")


def _qat_layers(modules: Iterable[nn.Module]) -> Iterator[QatLinear]:
    return (layer for module in modules for layer in module.modules() if isinstance(layer, QatLinear))


def _batches(data: Corpus, tokens: int, context: int | None) -> list[Tensor]:
    """Samples from all over the data, joined and cut into equal rows so that no padding is measured."""
    stream = np.concatenate([data[index].table[0] for index in data.spread(tokens, len(data))])
    length = min(ROW_LENGTH, context or ROW_LENGTH, len(stream))
    count = min(len(stream) // length, ceil(tokens / length))
    ids = torch.from_numpy(stream[: count * length]).long().view(count, length)
    return list(ids.split(max(1, TOKENS_AT_ONCE // length)))


def _block_output(model: Any, ids: Tensor) -> Any:
    """What a block returns, or None unless each block takes just what the one before it gave."""
    passed: list[tuple[tuple[Any, ...], Any]] = []
    hooks = [
        block.register_forward_hook(lambda _, args, out: passed.append((args, out)))
        for block in blocks(model)
    ]
    model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    given = [args[0] if args else None for args, _ in passed]
    chained = all(x is hidden_of(out) for x, (_, out) in zip(given[1:], passed, strict=False))
    return passed[0][1] if len(passed) == len(hooks) and given[0] is not None and chained else None


class _Recorded(Exception):
    pass


def _record(model: Any, ids: Tensor, returned: Any) -> list[Call]:
    """Each block's masks, positions and so on. No block runs, so only the first has its true input."""
    calls: list[Call] = []
    chain = blocks(model)

    def stand_in(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        calls.append(Call(hidden, args, kwargs))
        if len(calls) == len(chain):
            raise _Recorded
        return hidden if isinstance(returned, Tensor) else (hidden, *returned[1:])

    for block in chain:
        vars(block)["forward"] = stand_in
    with suppress(_Recorded):
        model(input_ids=ids, use_cache=False)
    for block in chain:
        del block.forward
    return calls


def _to_device(call: Call, device: torch.device) -> Call:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)

    return Call(*tree_map_only(Tensor, move, (call.hidden, call.args, call.kwargs)))


def _unwrapped(target: nn.Module, name: str) -> nn.Module:
    module = target.get_submodule(name)
    layer: nn.Module = module.base_layer if isinstance(module, lora.Linear) else module
    return layer


def _working_copy(block: nn.Module, target: nn.Module) -> nn.Module:
    """`block` in fp32, with QAT layers wherever `target` has them."""
    work = copy.deepcopy(block).float()
    for name, module in list(work.named_modules()):
        if isinstance(wanted := _unwrapped(target, name), QatLinear):
            layer = QatLinear(module, wanted.kernels)
            layer.add_grid(wanted.positive_scales)
            layer.enabled = False
            work.set_submodule(name, layer)
    return work


def _write_back(work: nn.Module, target: nn.Module) -> None:
    for name, module in work.named_modules():
        for attribute, value in module.named_parameters(recurse=False):
            parameter = getattr(_unwrapped(target, name), attribute)
            narrow = value.to(parameter.dtype)
            if attribute == "weight" and isinstance(module, QatLinear) and narrow.dtype != value.dtype:
                # A narrower dtype may push a weight into the next cell; then it takes its own cell's centre.
                wanted = module.quantized(value)
                stays = module.quantized(narrow).codes == wanted.codes
                narrow = torch.where(stays, narrow, wanted.dequantize(narrow.dtype))
            keep_rows(parameter, narrow)
