"""Running a GGUF file in llama.cpp."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

import numpy as np
import torch
from torch import Tensor

from hwqat.errors import RunError
from hwqat.targets.target import Predicted

PROGRAM = "llama-perplexity"
IMAGE_PROGRAM = "llama-mtmd-cli"
PRINTED_VALUES = 16
IMAGE_SECONDS = 600  # a large tower can take far longer in a build without vector instructions


def missing_program() -> str | None:
    if shutil.which(PROGRAM):
        return None
    return (
        f"llama.cpp's {PROGRAM} is not on the PATH (conda-forge and Homebrew have llama.cpp). "
        f"To check the file: {PROGRAM} -m FILE -f TEXT."
    )


def predict(path: Path, text: str, length: int) -> Predicted:
    """Run the file. llama.cpp tokenizes the text, wants twice `length` tokens and scores the second half."""
    with TemporaryDirectory() as folder:
        (given := Path(folder, "text")).write_text(f"{text} {text}", encoding="utf-8")
        saved = Path(folder, "logits")
        files = "-m", path.absolute(), "-f", given, "--save-all-logits", saved
        sizes = "-c", length, "-b", length, "--chunks", 1, "-t", torch.get_num_threads()
        command = [PROGRAM, *map(str, (*files, *sizes)), "--no-warmup"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        if done.returncode or not saved.exists():
            raise RunError(f"{PROGRAM} says:\n" + "\n".join(done.stdout.splitlines()[-8:]))
        words = torch.from_numpy(np.fromfile(saved, np.int32))
    # A tag of 8 bytes, three sizes and the tokens. Then for each prediction a step, its least value, and
    # 16-bit multiples of the step.
    ids, rows = words[5:].tensor_split([length])
    rows = rows.view(length - 1 - length // 2, -1)
    step, least = rows[:, :2].view(torch.float32).split(1, dim=-1)
    scores = least + step * rows[:, 2:].view(torch.uint16).float()
    return Predicted("llama.cpp", ids.long(), scores, length // 2)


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
        switches = "--no-warmup", "-fit", "off", "-fa", "off", "-v"
        # Unasked, a tower gets no BLAS, and conda-forge's build is then several times slower.
        environment = {"MTMD_BACKEND_DEVICE": "BLAS", **os.environ, "MTMD_DEBUG_EMBEDDINGS": "1"}
        log: list[str] = []
        with subprocess.Popen(
            [IMAGE_PROGRAM, *map(str, (*files, *sizes, *prompt, *switches))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=environment,
        ) as process:
            (timer := Timer(IMAGE_SECONDS, process.kill)).start()
            deadline = time.monotonic() + IMAGE_SECONDS - 1
            try:
                for line in process.stdout or ():
                    if "Stats: mean" in line:  # the other tiles and the answer would only cost time
                        printed = "".join(log).rpartition("Token 0 (first")[2]
                        values = re.findall(r"(?<![\d.])-?\d+\.\d{6}(?= )|nan|inf", printed)
                        return torch.tensor([float(value) for value in values])
                    log.append(line)
                if process.wait() and time.monotonic() < deadline:
                    raise RunError(f"{IMAGE_PROGRAM} says:\n{''.join(log[-8:]).rstrip()}")
            finally:
                timer.cancel()
                process.kill()
    return None
