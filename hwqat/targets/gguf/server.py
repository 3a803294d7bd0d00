"""A llama-server of hwqat's own, on the CPU and on a socket that only this user can reach."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from hwqat.errors import RunError

PROGRAM = "llama-server"
# No rounding that can be avoided, so that it hides no fault. The device may still hold the run's models.
SWITCHES = "-dev", "none", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off", "-np", 1, "--no-warmup"
Ask = Callable[..., Any]
"""Posts its keyword arguments to a path, or gets that if there are none, and returns the answer."""


def plain_environment() -> dict[str, str]:
    """Return the environment without the variables that give llama.cpp's programs their arguments."""
    return {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}


@contextmanager
def serving(path: Path, context: int, *switches: str) -> Iterator[Ask]:
    """Serve a GGUF file, with room for `context` tokens."""
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        address = str(Path(folder, "server.sock"))
        arguments = "-m", path.absolute(), "--host", address, "-c", context, "-t", torch.get_num_threads()
        command = [PROGRAM, *map(str, (*arguments, *SWITCHES, *switches))]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=plain_environment()
        ) as process:
            try:
                while not _is_ready(address):
                    if process.poll() is not None:
                        raise ConnectionError
                    time.sleep(0.01)
                yield partial(_ask, address)
            except ConnectionError:
                last = log.read_text(errors="replace").splitlines()[-8:]
                raise RunError("\n".join([f"{PROGRAM} says:", *last])) from None
            finally:
                process.kill()


def _is_ready(address: str) -> bool:
    with suppress(FileNotFoundError, ConnectionError, RunError):
        return bool(_ask(address, "/health"))
    return False


def _ask(address: str, path: str, **request: Any) -> Any:
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(address)
        (connection := HTTPConnection("localhost")).sock = own
        connection.request("POST" if request else "GET", path, json.dumps(request) if request else None)
        answer = json.loads(connection.getresponse().read().decode(errors="replace"))
    if "error" in answer:
        raise RunError(f"{PROGRAM} says: {answer['error']['message']}")
    return answer
