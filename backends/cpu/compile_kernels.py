"""Compile the C kernels into a library for each instruction set: `compile_kernels.py FOLDER [FLAG ...]`."""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")
FLAGS = [
    "-O3",
    "-std=gnu11",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-trapping-math",
    "-fno-math-errno",
]
# The libraries share their functions' names, so each must call its own.
FLAGS += ["-fvisibility=protected"] * (sys.platform == "linux")
AVX2 = ["-mavx2", "-mfma"]
X86 = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]}


def compile_kernels(folder: Path, flags: Sequence[str] = ()) -> list[Path]:
    """Raises OSError or CalledProcessError, and then leaves no library behind."""
    targets: dict[str, list[str]] = {"portable": []} | (X86 if platform.machine() == "x86_64" else {})
    libraries = [folder / f"libkernels-{name}.so" for name in targets]

    def build(library: Path, target: list[str]) -> None:
        command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *target, *flags]
        files = [*map(str, sorted(SOURCES.glob("*.c"))), "-lm", "-o", str(library)]
        if subprocess.run([*command, "-fopenmp", *files]).returncode:  # Apple's clang has no OpenMP
            subprocess.run([*command, *files], check=True)

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(build, libraries, targets.values()))
    except (OSError, subprocess.CalledProcessError):
        for library in libraries:
            library.unlink(missing_ok=True)
        raise
    return libraries


if __name__ == "__main__":
    compile_kernels(Path(sys.argv[1]), sys.argv[2:])
