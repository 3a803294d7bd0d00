"""Fitting a block to the float block's output, through the layers that add to the residual stream.

Such a layer can undo more than the errors in its own input: it can also take back some of those that all
earlier layers have left in the stream.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hwqat.layers.dense import rows
from hwqat.memory.activation_store import ActivationStore
from hwqat.memory.plan import MemoryPlan


class ResidualStream:
    """The gap between the float model's stream and the quantized one's, as a block's layers are rounded."""

    def __init__(
        self,
        writers: Sequence[nn.Module],
        exact: ActivationStore,
        rounded: ActivationStore,
        memory: MemoryPlan,
    ) -> None:
        """Start at the block's inputs. The `writers` add their outputs to the stream, in that order."""
        self.writers = writers
        self._added = {layer: memory.activations() for layer in writers[:-1]}
        self._inputs, self._memory = (exact, rounded), memory
        self._gaps: ActivationStore | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep what the writers add, while the float block runs."""
        with ExitStack() as hooks:
            for layer, added in self._added.items():
                hooks.enter_context(layer.register_forward_hook(partial(_keep, added)))
            yield

    def gaps(self) -> Iterator[Tensor]:
        """Yield for each batch the (tokens, width) float stream less the quantized one."""
        pairs = zip(*self._inputs, strict=True)
        return map(rows, self._gaps or (exact.float() - rounded for exact, rounded in pairs))

    def advance(self, layer: nn.Module, outputs: ActivationStore | None) -> None:
        """Go past a writer, given what it adds now that it is rounded, if that is known."""
        if (added := self._added.pop(layer, None)) and outputs:
            parts = zip(self.gaps(), added, outputs, strict=True)
            self._gaps = self._memory.activations(gap + exact - rows(given) for gap, exact, given in parts)


def _keep(added: ActivationStore, _: nn.Module, __: Any, output: Tensor) -> None:
    added.append(rows(output).clone())  # the block may go on in place
