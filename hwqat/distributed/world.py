"""This process's place among a run's ranks, as torchrun or Slurm put it in the environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ASSUMED: ContextVar[dict[str, int] | None] = ContextVar("ranks", default=None)


@contextmanager
def assuming(ranks: int, ranks_here: int) -> Iterator[None]:
    """Act as the first of so many ranks, whatever the environment says: to plan, or to work alone."""
    token = _ASSUMED.set({"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks_here})
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def _read(torchrun: str, slurm: str, default: int) -> int:
    if assumed := _ASSUMED.get():
        return assumed.get(torchrun, default)
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        return int(os.environ.get(torchrun, default))
    return int(os.environ.get(slurm, default)) if started_by_srun() else default


def started_by_srun() -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but runs once. Only srun's tasks have a step.
    return "SLURM_STEP_NUM_TASKS" in os.environ and "RANK" not in os.environ


def size() -> int:
    """Return the number of ranks on all machines."""
    return _read("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", 1)


def local_size() -> int:
    """Return the number of ranks on this machine, or under Slurm on the fullest one."""
    # Slurm writes the tasks of each machine as in 8(x2),4.
    tasks = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "") * started_by_srun())
    return _read("LOCAL_WORLD_SIZE", "LOCAL_WORLD_SIZE", max(map(int, tasks), default=1))


def rank() -> int:
    return _read("RANK", "SLURM_PROCID", 0)


def local_rank() -> int:
    return _read("LOCAL_RANK", "SLURM_LOCALID", 0)


def is_lead() -> bool:
    """Return whether this is the lead rank, which prints and writes whatever is not sharded."""
    return rank() == 0
