"""Running a block on all batches again and again, as more of its layers are rounded."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from hwqat.calibration.block_sequence import Call, hidden_of
from hwqat.kernels.device import DeviceContext
from hwqat.layers.replacing import standing_in
from hwqat.layers.weight_quantizer import WeightQuantizer
from hwqat.memory.activation_store import ActivationStore


class Reached(Exception):
    """A hook raises it to end a batch's pass."""


class Passes:
    """A part whose layers are all rounded, such as the attention, runs once more, and is then recalled."""

    def __init__(
        self,
        block: nn.Module,
        calls: Callable[[], Iterable[Call]],
        count: int,
        context: DeviceContext,
    ) -> None:
        self._block, self._calls, self._count, self._context = block, calls, count, context
        self._finished: dict[str, tuple[ActivationStore, int | None]] = {}
        """Each one's outputs, and if it returns a tuple, how many Nones follow them."""

    def run(self) -> ActivationStore:
        """Run every batch, and return the block's outputs for those that no hook ended early."""
        recalled = {
            name: partial(_recall, iter(store), nones) for name, (store, nones) in self._finished.items()
        }
        parts = {name: one for name, one in self._block.named_children() if name not in recalled}
        seen = {
            name: (self._context.memory.activations(), list[int | None]())
            for name in parts
            if _is_rounded(parts[name])
        }
        outputs = self._context.memory.activations()
        with ExitStack() as hooks, standing_in(self._block, {**recalled}), self._context.autocast():
            for name, kept in seen.items():
                hooks.enter_context(parts[name].register_forward_hook(partial(_keep, *kept)))
            for call in self._calls():
                with suppress(Reached):
                    outputs.append(call.run(self._block))
        for name, (store, forms) in seen.items():
            if len(store) == len(forms) == self._count:
                self._finished[name] = store, forms[0]
        return outputs


def _is_rounded(part: nn.Module) -> bool:
    """Return whether it has several layers, all rounded. A lone layer's output may be too wide to keep."""
    states = [one.enabled for one in part.modules() if isinstance(one, WeightQuantizer)]
    return len(states) > 1 and all(states)


def _keep(store: ActivationStore, forms: list[int | None], _: nn.Module, __: Any, output: Any) -> None:
    rest = output[1:] if type(output) is tuple else ()
    forms.append(len(rest) if type(output) is tuple else None)
    if isinstance(output, Tensor | tuple) and all(one is None for one in rest):
        store.append(hidden_of(output).clone())


def _recall(outputs: Any, nones: int | None, *_: Any, **__: Any) -> Any:
    hidden = next(outputs).clone()  # the block may go on in place
    return hidden if nones is None else (hidden, *[None] * nones)
