"""What the ranks of a run tell each other. With one rank, each function does the plain thing.

Every rank must make the same calls in the same order.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hwqat import place
from hwqat.errors import RunError, UserError

# A rank that dies closes its sockets, which ends a wait at once. A live one may write a model for hours.
PATIENCE = timedelta(hours=6)
Value = TypeVar("Value")

_store: dist.Store | None = None
_host_group: Any = None


def join(backend: str) -> None:
    """`backend` carries weights and gradients. Everything else goes through gloo, on the host."""
    global _store, _host_group
    if not dist.is_initialized():
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise UserError(
                f"This is rank {place.rank()} of {place.count()}, but {' and '.join(missing)} must be set "
                "for the ranks to meet: the first machine's name, and a free port on it."
            )
        store, rank, count = next(dist.rendezvous("env://", place.rank(), place.count()))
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
    """None on one rank."""
    return _host_group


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
    """Every rank's value, by rank."""
    values = [value] * place.count()
    if _host_group is not None:
        dist.all_gather_object(values, value, _host_group)
    return values


def on_lead(work: Callable[[], Value]) -> Value:
    """The lead works while the others wait. All get its result, or its refusal."""
    result: Any = None
    if place.is_lead():
        try:
            result = work()
        except (UserError, RunError) as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError | RunError):
        raise result
    return result  # type: ignore[no-any-return]


def first_to_fail() -> bool:
    """True on one rank only: the one whose error is the cause. The others' repeat it or follow from it."""
    try:
        return _store is None or _store.add("failures", 1) == 1
    except dist.DistError:  # the store went down with its host
        return True
