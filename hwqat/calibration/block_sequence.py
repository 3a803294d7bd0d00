"""A float model as a sequence of blocks, each of which can run alone on the device."""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from transformers import Cache

from hwqat.calibration.copies import float_copy, moved
from hwqat.calibration.towers import TowerOutputs
from hwqat.errors import is_machine_failure
from hwqat.layers.replacing import standing_in
from hwqat.models.prediction import LanguageModel

TOKENS_AT_ONCE = 1024
PROBE_TOKENS = 8

Inputs = Mapping[str, Tensor]
"""A model's keyword arguments for one batch without padding. `input_ids` are (rows, length)."""


@dataclass(frozen=True)
class Call:
    """How the model calls a block for one batch."""

    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    added: Tensor | None = None
    """To the output of the block before, as Qwen3-VL adds an image's features."""

    @classmethod
    def of(cls, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """Return the call, with a copy of any mapping in which the blocks leave things for each other."""
        return cls(hidden, *tree_map_only(UserDict, dict, (args, kwargs)))

    def run(self, block: nn.Module) -> Tensor:
        return hidden_of(block(self.hidden, *self.args, **self.kwargs))

    def effects(self, block: nn.Module) -> Tensor:
        """Run the block, and return all that it gives to later blocks as one vector."""
        args, kwargs = tree_map_only(Tensor, lambda x: x, (self.args, self.kwargs))
        output = block(self.hidden, *args, **kwargs)
        known = {id(x) for x in tree_leaves((hidden_of(output), self.args, self.kwargs))}
        others = (
            x for x in tree_leaves((output, args, kwargs)) if isinstance(x, Tensor) and id(x) not in known
        )
        return torch.cat([x.flatten().float() for x in (hidden_of(output) - self.hidden, *others)])

    def given(self, hidden: Tensor, device: torch.device) -> "Call":
        """Return the call for that output of the block before, on the device and in fp32."""
        hidden, args, kwargs, added = moved((hidden, self.args, self.kwargs, self.added), device)
        return Call(hidden if added is None else hidden + added, args, kwargs)


def hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def probe_of(inputs: Inputs) -> Inputs:
    """Return a few tokens of the batch, without any images."""
    return {"input_ids": inputs["input_ids"][:1, :PROBE_TOKENS]}


class _Recorded(Exception):
    pass


@dataclass(frozen=True)
class BlockSequence:
    model: LanguageModel
    """It stays where it is, usually on the host."""
    blocks: Mapping[str, nn.Module]
    returned: Mapping[str, Any]
    """For each block, zeros in the form of what it returns."""
    towers: TowerOutputs
    shares: bool = False
    """Whether blocks get more from earlier ones than the hidden state, such as Gemma 4's keys and values.
    Calibration then gives them what they get in the float model."""

    @classmethod
    def of(cls, model: LanguageModel, batches: Sequence[Inputs]) -> "BlockSequence | None":
        """Return None unless each block runs once, in order, on a state with a row for each token."""
        probe, names = probe_of(batches[0]), model.structure.blocks
        calls, outputs = _true_calls(model, probe)
        leaves = tree_leaves([(one.args, one.kwargs) for one in calls])
        if not names or list(outputs) != list(names) or len(calls) != len(names):
            return None
        if any(isinstance(one, Cache) for one in leaves) or not all(
            one.hidden.shape == hidden_of(out).shape and one.hidden.shape[:2] == probe["input_ids"].shape
            for one, out in zip(calls, outputs.values(), strict=True)
        ):
            return None
        blocks = dict(zip(names, model.structure.blocks_of(model.module), strict=True))
        sequence = cls(model, blocks, tree_map_only(Tensor, torch.zeros_like, outputs), TowerOutputs(model))
        is_direct = all(
            b.hidden.equal(hidden_of(a)) for a, b in zip(outputs.values(), calls[1:], strict=False)
        )
        if not (is_direct and sequence._gives(probe, calls, torch.equal)):
            sequence = replace(sequence, shares=True)
            if not sequence._gives(probe, calls, lambda ours, theirs: ours.shape == theirs.shape):
                return None
        sequence.towers.record(batches, sequence.first_state)
        return sequence

    @property
    def names(self) -> Sequence[str]:
        return self.model.structure.blocks

    def in_int8(self) -> "BlockSequence":
        """Return the sequence whose float blocks and head multiply in int8, where the backend can."""
        model = copy.copy(self.model)
        model.context = model.context.in_int8()
        return replace(self, model=model)

    def first_state(self, inputs: Inputs) -> Tensor:
        return self.calls(inputs, 1)[0].hidden

    def calls(self, inputs: Inputs, count: int | None = None) -> list[Call]:
        """Record each block's masks, positions and other arguments. Only the first call has its input."""
        calls: list[Call] = []
        last: list[Tensor] = []

        def block(name: str, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            call = Call.of(hidden, args, kwargs)
            if calls:
                added = hidden - last.pop()
                call = replace(call, hidden=torch.empty(0), added=added if added.any() else None)
            calls.append(call)
            if len(calls) == (count or len(self.names)):
                raise _Recorded
            output = (
                self._run(name, hidden, args, kwargs)
                if self.shares
                else self.as_returned(name, torch.zeros_like(hidden))
            )
            last.append(hidden_of(output).clone())
            return output

        with suppress(_Recorded):
            self.run_around(inputs, block)
        return calls

    def run_around(self, inputs: Inputs, instead: Callable[..., Any]) -> Any:
        """Run the model's forward pass, with `instead` called for each block, on its name and arguments."""
        functions: dict[str, Callable[..., Any]] = {name: partial(instead, name) for name in self.names}
        with standing_in(self.model.module, functions | self.towers.stand_ins(inputs)):
            return self.model.module(**inputs, use_cache=False)

    def as_returned(self, name: str, hidden: Tensor) -> Any:
        example = self.returned[name]
        return hidden if isinstance(example, Tensor) else (hidden, *example[1:])

    def float_block(self, name: str) -> nn.Module:
        return float_copy(self.blocks[name], self.model.context)

    def _run(self, name: str, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self.model.context
        there, args, kwargs = moved((hidden, args, kwargs), context.device)
        with context.autocast():
            return moved(self.float_block(name)(there, *args, **kwargs), hidden.device, hidden.dtype)

    def _gives(self, probe: Inputs, expected: list[Call], agree: Callable[[Tensor, Tensor], bool]) -> bool:
        try:
            found = self.calls(probe)
        except Exception as error:  # a model may do anything with what a stand-in returns
            if is_machine_failure(error):
                raise
            return False
        (ours, form), (theirs, wanted) = (
            tree_flatten([(one.args, one.kwargs) for one in calls]) for calls in (found, expected)
        )
        pairs = zip(ours, theirs, strict=False)
        return form == wanted and all(
            isinstance(a, Tensor) and agree(a, b) for a, b in pairs if isinstance(b, Tensor)
        )


def _true_calls(model: LanguageModel, inputs: Inputs) -> tuple[list[Call], dict[str, Any]]:
    """Run the whole model. Return the blocks' calls that begin with a hidden state, and their outputs."""
    calls: list[Call] = []
    outputs: dict[str, Any] = {}

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.extend(Call.of(hidden.clone(), args[1:], kwargs) for hidden in args[:1])

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        outputs[name] = tree_map_only(Tensor, Tensor.clone, output)

    with ExitStack() as hooks:
        for name in model.structure.blocks:
            block = model.module.get_submodule(name)
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(partial(after, name)))
        model.module(**inputs, use_cache=False)
    return calls, outputs
