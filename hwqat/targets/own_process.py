"""Calling a runtime in a process of its own, since importing one changes limits, variables and logging."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from hwqat.errors import RunError

T = TypeVar("T")


def not_installed(names: Iterable[str]) -> list[str]:
    """Return the packages that have no record. A run's `mlx/` or `vllm/` would pass for a module."""
    return [name for name in names if not any(distributions(name=name))]


def call(function: Callable[..., T], *arguments: Any) -> T:
    with TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-P", "-m", __name__, str(file)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"Its process ended with status {done.returncode}. {last}")
        result: T | RunError = pickle.loads(file.read_bytes())
    if isinstance(result, RunError):
        raise result
    return result


def _answer(file: Path) -> None:
    function, arguments = pickle.loads(file.read_bytes())
    try:
        result = function(*arguments)
    except RunError as error:
        result = error
    except Exception as error:  # the runtime's own types would import it into the caller
        result = RunError(f"{type(error).__name__}: {error}")
    file.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
