"""The `hwqat` command in processes of its own, as one rank or several that meet on loopback."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

TIMEOUT = 300


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def overrides(config: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in config.items()]


class Command:
    """Starts at once. Use it in a `with`, which ends whatever is still running."""

    def __init__(
        self, arguments: Sequence[str], ranks: int = 1, *, srun: bool = False, fork: bool = True
    ) -> None:
        """Ranks get torchrun's variables, or srun's. Forking saves seconds, but drivers may not bear it."""
        context: Any = multiprocessing.get_context("forkserver" if fork else "spawn")
        multiprocessing.set_forkserver_preload(["hwqat_conformance.warm"])
        self._logs = TemporaryDirectory(prefix="hwqat-ranks-")
        names = (
            ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
            if srun
            else ("WORLD_SIZE", "RANK", "LOCAL_RANK")
        )
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": loopback}
        self.processes = []
        for rank in range(ranks):
            place = dict(zip(names, map(str, (ranks, rank, rank)), strict=True)) if ranks > 1 else {}
            self._log(rank).touch()
            given = list(arguments), os.environ | shared | place, self._log(rank)
            self.processes.append(context.Process(target=_main, args=given))
            self.processes[-1].start()

    def __enter__(self) -> "Command":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self._logs.cleanup()

    @property
    def running(self) -> bool:
        return all(process.is_alive() for process in self.processes)

    @property
    def outputs(self) -> list[str]:
        """Each rank's stdout and stderr."""
        return [self._log(rank).read_text() for rank in range(len(self.processes))]

    def wait(self) -> list[int | None]:
        """Each rank's exit status, or None if it hangs."""
        for process in self.processes:
            process.join(TIMEOUT)
        return [process.exitcode for process in self.processes]

    def _log(self, rank: int) -> Path:
        return Path(self._logs.name, f"{rank}.log")


def complete(arguments: Sequence[str], ranks: int = 1, **options: bool) -> list[str]:
    """Run a command that has to succeed, and return each rank's output."""
    with Command(arguments, ranks, **options) as command:
        statuses = command.wait()
        assert statuses == [0] * ranks, f"exit statuses {statuses}\n" + "\n".join(command.outputs)
        return command.outputs


def _main(arguments: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    from hwqat.cli.main import main

    main(arguments, prog_name="hwqat")
