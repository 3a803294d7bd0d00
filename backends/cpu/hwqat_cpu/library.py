"""The compiled kernels: a library for each instruction set."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = Path(__file__).parent
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
LIMIT = "HWQAT_CPU_ISA"  # the environment variable that names the widest one to use
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}


class Library:
    def __init__(self, instruction_set: str) -> None:
        self.name = f"native {instruction_set}"
        self.instruction_set = instruction_set
        self.functions = ctypes.CDLL(str(FOLDER / f"libkernels-{instruction_set}.so"))

    def __deepcopy__(self, _: object) -> "Library":
        return self

    def call(self, name: str, *arguments: Any) -> None:
        """Tensors go as their addresses and dtypes as their numbers. The number of threads is added."""
        if getattr(self.functions, f"hwqat_{name}")(*map(_for_c, (*arguments, torch.get_num_threads()))):
            raise MemoryError


def allowed_instruction_sets() -> tuple[str, ...]:
    widest = os.environ.get(LIMIT) or INSTRUCTION_SETS[-1]
    if widest not in INSTRUCTION_SETS:
        raise ValueError(f"{LIMIT}={widest} should be one of {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(widest) + 1]


def has_feature(name: str) -> bool:
    """Whether the CPU has this part of AVX-512 or AMX, by torch's name for it, and may use it."""
    return "avx512" in allowed_instruction_sets() and bool(torch.cpu.get_capabilities().get(name))


@cache
def libraries() -> tuple[Library, ...]:
    """Those that this CPU runs, the best last. None, if they were not built."""
    try:
        count = Library("portable").functions.hwqat_instruction_sets()
        return tuple(map(Library, allowed_instruction_sets()[:count]))
    except OSError:
        return ()


def structure(**fields: Any) -> Any:
    """A C struct with these fields, of these ctypes."""
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def floating(x: Tensor) -> Tensor:
    """As the C reads it: contiguous, and bf16 or fp32."""
    return (x if x.dtype == torch.bfloat16 else x.float()).contiguous()


def require(holds: bool, expected: str) -> None:
    """The C trusts the sizes that it is given."""
    if not holds:
        raise ValueError(f"expected {expected}")


def _for_c(value: Any) -> Any:
    """By exact type, which is quicker to test and keeps out tensor subclasses, whose memory may not exist."""
    kind = type(value)
    if kind is int or kind is bool:
        return ctypes.c_int64(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        require(value.is_cpu and value.is_contiguous(), "a contiguous host tensor")
        return ctypes.c_void_p(value.data_ptr())
    if kind is torch.dtype:
        return ctypes.c_int64(TYPES[value])
    if kind is float:
        return ctypes.c_double(value)
    return None if value is None else ctypes.byref(value)
