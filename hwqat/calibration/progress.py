"""Keeping calibration's finished blocks in the cache, and taking up an earlier start."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from hwqat.calibration.block import BlockInputs
from hwqat.distributed import collectives
from hwqat.kernels.device import HOST, DeviceContext
from hwqat.output.stage_cache import StageCache, Tensors

# The hidden states serve only a restart, so no more of them are written than this many bytes a second.
STATE_BYTES_A_SECOND = 2_000_000


class BlockProgress:
    def __init__(
        self, cache: StageCache, blocks: int, context: DeviceContext, writer: ThreadPoolExecutor
    ) -> None:
        self._cache, self._blocks, self._context, self._writer = cache, blocks, context, writer
        self._writing: Future[Tensors] | None = None
        self._last_states = time.monotonic()

    def finished(self) -> tuple[list[Tensors], BlockInputs | None]:
        """Return the blocks that an earlier start calibrated, and the inputs of the next."""
        blocks: list[Tensors] = []
        while (block := self._cache.find_tensors(f"block_{len(blocks)}")) is not None:
            blocks.append(block)
        for count in range(len(blocks), 0, -1):
            if (stored := self._cache.given(count - 1).find_tensors("activations")) is not None:
                # They are copied, since a matmul may round otherwise at a file's alignment.
                half, store = len(stored) // 2, self._context.memory.activations
                halves = (
                    store(stored[str(start + one)].clone() for one in range(half)) for start in (0, half)
                )
                return blocks[:count], BlockInputs(*halves)
        return [], None

    def keep(self, place: int, tensors: Tensors, inputs: BlockInputs) -> Iterator[Tensors]:
        """Store a block, and yield those that are now on the disk.

        A device with memory of its own goes on to the next block meanwhile. Ranks write together, so wait.
        """
        states, is_last = self._due_states(place, inputs), place == self._blocks - 1
        if self._writing:
            yield self._writing.result()
        if is_last or self._context.backend.shares_host_memory or collectives.size() > 1:
            yield self._write(place, tensors, states)
            return
        self._writing = self._writer.submit(
            self._write, place, _on_host(tensors), states and _on_host(states)
        )

    def _due_states(self, place: int, inputs: BlockInputs) -> Tensors | None:
        if place == self._blocks - 1:
            return {}
        batches = [*inputs.float_inputs.stored, *inputs.quantized_inputs.stored]
        (seconds,) = collectives.largest([time.monotonic() - self._last_states])
        if sum(x.nbytes for x in batches) > STATE_BYTES_A_SECOND * max(1, seconds):
            return None
        self._last_states = time.monotonic()
        return {str(number): x for number, x in enumerate(batches)}

    def _write(self, place: int, tensors: Tensors, states: Tensors | None) -> Tensors:
        stored = self._cache.store_tensors(f"block_{place}", tensors)
        if states is not None:
            self._cache.given(place).store_tensors("activations", states)
        return stored


def _on_host(tensors: Tensors) -> Tensors:
    return {key: x.to(HOST) for key, x in tensors.items()}
