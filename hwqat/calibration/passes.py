"""Running a block on all batches again and again, as more of its layers are rounded."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from hwqat.calibration.block_sequence import Call, hidden_of
from hwqat.kernels.device import DeviceContext
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.qat_weights import WeightRounding
from hwqat.layers.replacing import standing_in
from hwqat.memory.spill import ActivationStore


class Reached(Exception):
    """A hook raises it to end a batch's pass."""


class Passes:
    """A part whose layers are all rounded, such as the attention, runs once more, and is then recalled."""

    def __init__(
        self,
        block: nn.Module,
        calls: Callable[[], Iterable[Call]],
        shelf: ActivationStore,
        context: DeviceContext,
    ) -> None:
        self._block, self._calls, self._shelf, self._context = block, calls, shelf, context
        self._finished: dict[str, tuple[ActivationStore, int | None]] = {}
        """Each one's outputs, and if it returns a tuple, how many Nones follow them."""

    def run(self) -> ActivationStore:
        """The block's outputs, unless its passes are ended early."""
        recalled = {
            name: partial(_recall, iter(shelf), nones) for name, (shelf, nones) in self._finished.items()
        }
        parts = {name: one for name, one in self._block.named_children() if name not in recalled}
        seen = {name: (self._shelf.like(), list[int | None]()) for name in parts if _is_rounded(parts[name])}
        outputs = self._shelf.like()
        with ExitStack() as hooks, standing_in(self._block, {**recalled}), self._context.autocast():
            for name, kept in seen.items():
                hooks.enter_context(parts[name].register_forward_hook(partial(_keep, *kept)))
            for call in self._calls():
                with suppress(Reached):
                    outputs.append(call.run(self._block))
        for name, (shelf, forms) in seen.items():
            if len(shelf) == len(forms) == len(self._shelf):
                self._finished[name] = shelf, forms[0]
        return outputs


def _is_rounded(part: nn.Module) -> bool:
    """And has several layers: the output of a lone one may be far wider than a hidden state."""
    states = [one.enabled for one in part.modules() if isinstance(one, QatLinear | WeightRounding)]
    return len(states) > 1 and all(states)


def _keep(shelf: ActivationStore, forms: list[int | None], _: nn.Module, __: Any, output: Any) -> None:
    rest = output[1:] if type(output) is tuple else ()
    forms.append(len(rest) if type(output) is tuple else None)
    if isinstance(output, Tensor | tuple) and all(one is None for one in rest):
        shelf.append(hidden_of(output).clone())


def _recall(outputs: Any, nones: int | None, *_: Any, **__: Any) -> Any:
    hidden = next(outputs).clone()  # the block may go on in place
    return hidden if nones is None else (hidden, *[None] * nones)
