"""Running a block on all batches again and again, as more of its layers are rounded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from hwqat.calibration.block_sequence import Call, hidden_of
from hwqat.kernels.device import DeviceContext
from hwqat.layers.code_cache import keeping_codes
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.replacing import standing_in
from hwqat.layers.weight_quantizer import WeightQuantizer
from hwqat.memory.activation_store import ActivationStore


class Reached(Exception):
    """A hook raises it to end a batch's pass."""


class Passes:
    """A part whose layers are all rounded, such as the attention, is recalled and not run again."""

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
        self._ends: dict[QatLinear, tuple[str, int | None]] = {}
        """The layers whose output a part returns as it is, with the part's name and its Nones."""

    def find_last_layers(self, probe: Call) -> None:
        """Note which layer ends each part, by running the block on a probe."""
        outputs: dict[nn.Module, list[Any]] = defaultdict(list)  # which also keeps their memory apart
        identities: dict[nn.Module, object] = {}

        def note(module: nn.Module, _: Any, output: Any) -> None:
            outputs[module].append(output)
            is_plain = len(outputs[module]) == 1 and _is_hidden_state(output)
            identities[module] = _identity(hidden_of(output)) if is_plain else None

        with ExitStack() as hooks, self._context.autocast():
            for module in self._block.modules():
                hooks.enter_context(module.register_forward_hook(note))
            probe.run(self._block)
        for name, part in self._block.named_children():
            for layer in part.modules() if identities.get(part) else ():
                if isinstance(layer, QatLinear) and identities.get(layer) == identities[part]:
                    self._ends[layer] = name, _nones(outputs[part][0])

    def stream_writers(self, block: nn.Module, probe: Call) -> list[QatLinear]:
        """Return the layers that end a part, if the block only adds its parts' outputs to its input.

        `block` is the twin without the backend's kernels, which computes in fp32.
        """
        added, given = list[tuple[str, Tensor]](), probe.hidden.clone()

        def note(name: str, _: nn.Module, __: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) else output
            if isinstance(first, Tensor) and first.shape == given.shape:
                added.append((name, first.clone()))

        with ExitStack() as hooks:
            for name, part in block.named_children():
                if any(isinstance(one, WeightQuantizer) for one in part.modules()):
                    hooks.enter_context(part.register_forward_hook(partial(note, name)))
            change = probe.run(block) - given
        if not (change - sum(output for _, output in added)).norm() < 1e-3 * change.norm():
            return []
        return [layer for layer, (name, _) in self._ends.items() if name in dict(added)]

    def finish(self, layer: QatLinear, inputs: ActivationStore) -> ActivationStore | None:
        """If a newly rounded layer ends a part, return that part's outputs for the layer's `inputs`."""
        name, nones = self._ends.get(layer, ("", None))
        if name and len(inputs) == self._count and _is_rounded(self._block.get_submodule(name)):
            with self._context.autocast(), keeping_codes([layer]):
                self._finished[name] = self._context.memory.activations(map(layer, inputs)), nones
            return self._finished[name][0]
        return None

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
            hooks.enter_context(keeping_codes([self._block]))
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
    forms.append(_nones(output))
    if _is_hidden_state(output):
        store.append(hidden_of(output).clone())


def _is_hidden_state(output: Any) -> bool:
    """Return whether the output is a tensor, alone or in a tuple with nothing else but Nones."""
    first, *rest = output if type(output) is tuple else (output,)
    return isinstance(first, Tensor) and all(one is None for one in rest)


def _nones(output: Any) -> int | None:
    return len(output) - 1 if type(output) is tuple else None


def _identity(x: Tensor) -> object:
    """Return what two living tensors share only if they are the same memory, with no change in between."""
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x._version


def _recall(outputs: Any, nones: int | None, *_: Any, **__: Any) -> Any:
    hidden = next(outputs).clone()  # the block may go on in place
    return hidden if nones is None else (hidden, *[None] * nones)
