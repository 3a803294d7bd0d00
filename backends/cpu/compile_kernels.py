"""Compile the C kernels into a library for each instruction set: `compile_kernels.py FOLDER [FLAG ...]`.

`CC` names the compiler, which may be gcc or clang, and may build for another machine.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

SOURCES = Path(__file__).with_name("kernels")
FLAGS = "-O3", "-std=gnu11", "-fPIC", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"
HIDDEN = "-fvisibility=hidden"  # the libraries share their functions' names, so each must call its own
WITH_DOT = "product.c", "packed.c", "int8_gradients.c", "rounded_product.c"  # those that include dot.h


@dataclass(frozen=True)
class InstructionSet:
    name: str
    flags: tuple[str, ...] = ()
    base: "InstructionSet | None" = None
    """One from which it differs only in the `WITH_DOT` files, and whose other objects it shares."""


PORTABLE = InstructionSet("portable")
AVX2 = InstructionSet("avx2", ("-mavx2", "-mfma", "-mf16c"))
AVX512 = "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"
X86 = (
    AVX2,
    InstructionSet("avxvnni", (*AVX2.flags, "-mavxvnni", "-DAVX_VNNI"), AVX2),
    InstructionSet("avx512", (*AVX2.flags, *AVX512)),
)
ARM = (
    InstructionSet("dotprod", ("-march=armv8.2-a+dotprod",), PORTABLE),
    InstructionSet("i8mm", ("-march=armv8.2-a+dotprod+i8mm",), PORTABLE),
)
BY_MACHINE = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}


def compile_kernels(folder: Path, flags: Sequence[str] = ()) -> list[Path]:
    """Build a library for each instruction set that the compiler knows for its machine, and return them.

    On OSError or CalledProcessError it leaves no library behind.
    """
    cc = shlex.split(os.environ.get("CC", "cc"))
    machine = subprocess.check_output([*cc, "-dumpmachine"], text=True).partition("-")[0]
    known = [PORTABLE, *(one for one in BY_MACHINE.get(machine, ()) if _knows(cc, one))]
    libraries = {one: folder / f"libkernels-{one.name}.so" for one in known}
    _remove_libraries(folder)
    try:
        with TemporaryDirectory() as objects:
            _build([*cc, *FLAGS, HIDDEN], flags, libraries, Path(objects))
    except (OSError, subprocess.CalledProcessError):
        _remove_libraries(folder)
        raise
    return list(libraries.values())


def _knows(cc: list[str], instruction_set: InstructionSet) -> bool:
    command = [*cc, *instruction_set.flags, "-E", "-x", "c", os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def _build(
    command: list[str], flags: Sequence[str], libraries: dict[InstructionSet, Path], objects: Path
) -> None:
    compiles: dict[str, list[str]] = {}

    def object_of(source: Path, wanted: InstructionSet) -> str:
        one = wanted.base if wanted.base and source.name not in WITH_DOT else wanted
        path = str(objects / f"{source.stem}-{one.name}.o")
        compiles[path] = [*command, *one.flags, *flags, "-c", str(source), "-o", path]
        return path

    parts = {one: [object_of(source, one) for source in sorted(SOURCES.glob("*.c"))] for one in libraries}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, compiles.values()))
    for one, library in libraries.items():
        subprocess.check_call([*command, *flags, "-shared", *parts[one], "-lm", "-o", str(library)])


def _remove_libraries(folder: Path) -> None:
    for library in folder.glob("libkernels-*.so"):
        library.unlink()


if __name__ == "__main__":
    compile_kernels(Path(sys.argv[1]), sys.argv[2:])
