"""What the ranks of a run tell each other. With one rank, each function does the plain thing.

Every rank must make the same calls in the same order.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from io import BytesIO
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hwqat.distributed import world
from hwqat.errors import RunError, UserError

# A rank that dies closes its sockets, which ends a wait at once. A live one may write a model for hours.
PATIENCE = timedelta(hours=6)
Value = TypeVar("Value")
Item = TypeVar("Item")

_store: Any = None
_host_group: Any = None


def join(backend: str) -> None:
    """Join the ranks. `backend` carries weights and gradients; all else goes through gloo, on the host."""
    global _store, _host_group
    if not dist.is_initialized():
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise UserError(
                f"This is rank {world.rank()} of {world.size()}, but {' and '.join(missing)} must be set "
                "for the ranks to meet: the first machine's name, and a free port on it."
            )
        store, rank, count = next(dist.rendezvous("env://", world.rank(), world.size()))
        # torchrun keeps its store when it restarts the ranks.
        _store = dist.PrefixStore(f"hwqat/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(backend, store=_store, rank=rank, world_size=count)
    if _host_group is None:
        _host_group = dist.new_group(backend="gloo", timeout=PATIENCE)


def leave() -> None:
    global _store, _host_group
    if _host_group is not None:
        wait()
        dist.destroy_process_group()
    _store = _host_group = None


def host_group() -> Any:
    """Return the gloo group, or None on one rank."""
    return _host_group


def size() -> int:
    """Return the number of joined ranks. It is 1 in a user's program, whose ranks have not joined."""
    return 1 if _host_group is None else world.size()


def wait() -> None:
    if _host_group is not None:
        dist.barrier(_host_group)


def totals(numbers: Sequence[float]) -> list[float]:
    return _reduce(numbers, dist.ReduceOp.SUM)


def largest(numbers: Sequence[float]) -> list[float]:
    return _reduce(numbers, dist.ReduceOp.MAX)


def _reduce(numbers: Sequence[float], operation: Any) -> list[float]:
    if _host_group is None:
        return list(numbers)
    reduced = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(reduced, operation, _host_group)
    return reduced.tolist()


def gather(value: Value) -> list[Value]:
    """Return every rank's value, by rank."""
    values = [value] * world.size()
    if _host_group is not None:
        dist.all_gather_object(values, value, _host_group)
    return values


def shared(work: Callable[[Item], Value], items: Sequence[Item]) -> Iterator[Value]:
    """Map `work` with the ranks taking turns. All get every result, whose tensors may come on the host."""
    if _host_group is None:
        yield from map(work, items)
        return
    for start in range(0, len(items), world.size()):
        some = items[start : start + world.size()]
        own = work(some[world.rank()]) if world.rank() < len(some) else None
        torch.save(own, sent := BytesIO())  # a plain pickle would come back on its sender's device
        for one in gather(sent.getvalue())[: len(some)]:
            yield torch.load(BytesIO(one), "cpu", weights_only=False)


def on_lead(work: Callable[[], Value]) -> Value:
    """Run `work` on the lead while the others wait. All get its result, or its refusal."""
    result: Any = None
    if world.is_lead():
        try:
            result = work()
        except (UserError, RunError) as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError | RunError):
        raise result
    return result  # type: ignore[no-any-return]


def report_failure(message: str) -> None:
    """Print the message if this rank failed first: the others' errors repeat it, or follow from it."""
    first = True
    with suppress(dist.DistError):  # the store may have gone down with its host
        first = _store is None or _store.add("failures", 1) == 1
    if first:
        print(message if world.is_lead() else f"[rank {world.rank()}] {message}", file=sys.stderr, flush=True)
    # Without torchrun the store is the lead's, so that stays a moment for the others to ask.
    if _store and world.is_lead():
        deadline = time.monotonic() + 2
        with suppress(dist.DistError):
            while _store.add("failures", 0) < world.size() and time.monotonic() < deadline:
                time.sleep(0.05)
