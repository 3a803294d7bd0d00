"""Running a vision tower in llama.cpp."""

import re
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

import torch
from torch import Tensor

from hwqat.errors import RunError
from hwqat.targets.gguf.server import plain_environment

IMAGE_PROGRAM = "llama-mtmd-cli"
PRINTED_VALUES = 16
TRIES = 6  # a thread writes its log, whose end is lost if the program is done first
IMAGE_SECONDS = 600  # a large tower can take far longer in a build without vector instructions


def first_features(model: Path, projector: Path, pixels: Tensor) -> Tensor | None:
    """Return the first and last values of the first token that llama.cpp makes of (side, side, 3) bytes.

    They come from its log, so they are None if a build does not print them, or not in time.
    """
    with TemporaryDirectory() as folder:
        header = f"P6 {len(pixels)} {len(pixels)} 255\n".encode()
        (image := Path(folder, "image.ppm")).write_bytes(header + pixels.numpy().tobytes())
        files = "-m", model.absolute(), "--mmproj", projector.absolute(), "--image", image
        sizes = "-c", 4096, "-n", 1, "-t", torch.get_num_threads(), "--image-min-tokens", 1
        prompt = "-p", "Describe it.", "--chat-template", "chatml"
        switches = "--no-warmup", "-fit", "off", "-fa", "off", "-v", "-dev", "none"
        # Unasked, a tower gets no BLAS, and conda-forge's build is then several times slower.
        environment = {"MTMD_BACKEND_DEVICE": "BLAS", **plain_environment(), "MTMD_DEBUG_EMBEDDINGS": "1"}
        command = [IMAGE_PROGRAM, *map(str, (*files, *sizes, *prompt, *switches))]
        deadline = time.monotonic() + IMAGE_SECONDS
        for _ in range(TRIES):
            log, status = _log_until_features(command, environment, deadline)
            if status is None:
                values = re.findall(
                    r"(?<![\d.])-?\d+\.\d{6}(?= )|nan|inf", "".join(log).rpartition("Token 0 (first")[2]
                )
                return torch.tensor([float(value) for value in values])
            if time.monotonic() >= deadline:
                return None
    if status:
        raise RunError(f"{IMAGE_PROGRAM} says:\n{''.join(log[-8:]).rstrip()}")
    return None


def _log_until_features(
    command: list[str], environment: dict[str, str], deadline: float
) -> tuple[list[str], int | None]:
    """Return the program's log, and its status if it ended before it had printed the features."""
    log: list[str] = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=environment,
    ) as process:
        (timer := Timer(deadline - time.monotonic(), process.kill)).start()
        try:
            for line in process.stdout or ():
                if "Stats: mean" in line:  # the other tiles and the answer would only cost time
                    return log, None
                log.append(line)
            return log, process.wait()
        finally:
            timer.cancel()
            process.kill()
