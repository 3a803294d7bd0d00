"""Starting the ranks through torchrun, and saying in a line how they ended."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import click

from hwqat.errors import UserError
from hwqat.host import cpu_count
from hwqat.signals import stopping_signals
from hwqat.terminal import say

LAUNCHER = "HWQAT_LAUNCHER_PID"
SECONDS_TO_SAVE = 600
FLAGS = {
    "nproc-per-node": "Ranks to start on this machine, one for each device.",
    "nnodes": "Machines. This and the flags below are torchrun's.",
    "node-rank": "This machine's number, from 0.",
    "master-addr": "The address of machine 0.",
    "master-port": "A free port on machine 0.",
    "local-addr": "The address at which the others reach this machine.",
    "rdzv-backend": "c10d lets the machines number themselves.",
    "rdzv-endpoint": "HOST:PORT at which they meet.",
    "rdzv-id": "A name for the job.",
    "rdzv-conf": "More settings for the meeting, as KEY=VALUE,...",
    "max-restarts": "Times to start again after a failure. Use it with --resume.",
}


def launcher_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the launcher's options to a command, each also in torchrun's spelling with underscores."""
    for name, text in reversed(FLAGS.items()):
        key = name.replace("-", "_")
        if key != name:
            command = click.option(f"--{key}", f"{key}_alias", hidden=True)(command)
        command = click.option(f"--{name}", key, metavar="N" if name[0] == "n" else None, help=text)(command)
    return click.option("--standalone", is_flag=True, hidden=True)(command)


def take_launcher_flags(options: dict[str, Any]) -> dict[str, str]:
    """Remove the launcher's flags from a command's options. Return none if the run is this one process."""
    options.pop("standalone")  # what one machine gets anyway
    flags = {}
    for name in FLAGS:
        key = name.replace("-", "_")
        value, alias = options.pop(key), options.pop(f"{key}_alias", None)
        if value or alias:
            flags[name] = value or alias
    return {} if planned_ranks(flags) == 1 and flags.keys() <= {"nproc-per-node", "nnodes"} else flags


def planned_ranks(flags: dict[str, str]) -> int:
    """Return the number of ranks, or with `--nnodes MIN:MAX` the fewest."""
    count = 1
    for name in "nproc-per-node", "nnodes":
        given = flags.get(name, "1")
        least = given.partition(":")[0] if name == "nnodes" else given
        if not least.isdecimal() or not int(least):
            raise UserError(f"--{name} {given}: should be a whole number above 0.")
        count *= int(least)
    return count


def launch(flags: dict[str, str], arguments: Sequence[str]) -> int:
    """Run `hwqat ARGUMENTS` on each rank, and return the exit status."""
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    given = [f"--{name}={value}" for name, value in flags.items()]
    if flags.get("nnodes", "1") == "1" and flags.keys() <= {"nproc-per-node", "nnodes", "max-restarts"}:
        given += ["--standalone", "--local-addr=127.0.0.1"]
    given += [f"--signals-to-handle={','.join(one.name for one in (*stopping_signals(), signal.SIGQUIT))}"]
    threads = max(1, cpu_count() // int(flags.get("nproc-per-node", 1)))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    os.environ[LAUNCHER] = str(os.getpid())
    if "TORCH_LOGS" not in os.environ:
        logging.disable(logging.ERROR)  # torchrun logs a page for every signal and failure
    try:
        run.run(run.parse_args([*given, "--module", "hwqat", *arguments]))
    except SignalException as stopped:
        return 128 + int(stopped.sigval)
    except ChildFailedError as failed:
        return _exit_status({rank: failure.exitcode for rank, failure in failed.failures.items()})
    except (RendezvousError, DistError, ValueError) as error:
        raise UserError(f"The machines did not meet: {error}") from error
    return 0


def _exit_status(statuses: dict[int, int]) -> int:
    """Return the job's exit status, and name any killed rank. After a failure the rest get SIGTERM."""
    killed = {rank: -status for rank, status in statuses.items() if status < 0 and status != -signal.SIGTERM}
    for rank, number in killed.items():
        hint = ", as happens when the host runs out of memory" if number == signal.SIGKILL else ""
        say(f"Error: rank {rank} was killed by {signal.Signals(number).name}{hint}.")
    ranked = (status for status in (2, 1, 130, 129, 143) if status in statuses.values())
    return 1 if killed else next(ranked, 1)


def follow_launcher() -> None:
    """Exit when the launcher does. A rank has its own session, and would outlive it with the lock held."""
    if LAUNCHER not in os.environ:
        return
    launcher = int(os.environ.pop(LAUNCHER))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
