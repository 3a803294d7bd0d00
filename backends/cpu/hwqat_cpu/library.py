"""The compiled kernels: a library for each instruction set."""

import ctypes
import os
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = Path(__file__).parent
INSTRUCTION_SETS = ("portable", "avx2", "avxvnni", "avx512", "dotprod", "i8mm")  # x86's, and then Arm's
LIMIT = "HWQAT_CPU_ISA"  # the environment variable that names the widest one to use
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}


class Library:
    def __init__(self, instruction_set: str, folder: Path | None = None) -> None:
        self.name = f"native {instruction_set}"
        self.instruction_set = instruction_set
        self._functions = ctypes.CDLL(str((folder or FOLDER) / f"libkernels-{instruction_set}.so"))
        self.call("use_threads", *_torch_threads())

    def __deepcopy__(self, _: object) -> "Library":
        return self

    def call(self, name: str, *arguments: Any) -> None:
        """Call a kernel. The arguments are the fields of its struct."""
        if getattr(self._functions, f"hwqat_{name}")(fields(arguments)):
            raise MemoryError

    def runnable(self) -> list[str]:
        """Return the instruction sets that the CPU has."""
        self.call("instruction_sets", found := torch.zeros((), dtype=torch.int32, device="cpu"))
        return [name for bit, name in enumerate(INSTRUCTION_SETS) if int(found) >> bit & 1]


def allowed_instruction_sets() -> tuple[str, ...]:
    widest = os.environ.get(LIMIT) or INSTRUCTION_SETS[-1]
    if widest not in INSTRUCTION_SETS:
        raise ValueError(f"{LIMIT}={widest} should be one of {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[: INSTRUCTION_SETS.index(widest) + 1]


def has_feature(name: str) -> bool:
    """Return whether the CPU has this part of AVX-512 or AMX, by torch's name for it, and may use it."""
    return "avx512" in allowed_instruction_sets() and bool(torch.cpu.get_capabilities().get(name))


@cache
def libraries() -> tuple[Library, ...]:
    """Return the libraries that this CPU runs, the best last. There are none if they were not built."""
    try:
        names = Library("portable").runnable()
    except (OSError, AttributeError):  # the latter, of a library that an older hwqat built
        return ()
    # An old compiler leaves out the instruction sets that it does not know.
    built = (name for name in names if (FOLDER / f"libkernels-{name}.so").exists())
    return tuple(Library(name) for name in built if name in allowed_instruction_sets())


def structure(**fields: Any) -> Any:
    """Return a C struct type with these fields, of these ctypes."""
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def floating(x: Tensor) -> Tensor:
    """Return a tensor as the C reads it: contiguous, and bf16 or fp32."""
    return (x if x.dtype == torch.bfloat16 else x.float()).contiguous()


def require(holds: bool, expected: str) -> None:
    """Raise unless a condition holds, since the C trusts the sizes that it is given."""
    if not holds:
        raise ValueError(f"expected {expected}")


def fields(arguments: tuple[Any, ...]) -> bytes:
    """Pack 8 bytes for each argument. Tensors and structures go as addresses, and dtypes as numbers."""
    return struct.pack(f"{len(arguments)}q", *map(_field, arguments))


def _field(value: Any) -> int:
    """Encode a value by its exact type, which is quick and keeps out tensor subclasses without memory."""
    kind = type(value)
    if kind is int or kind is bool:
        return int(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        require(value.is_cpu and value.is_contiguous(), "a contiguous host tensor")
        return int(value.data_ptr())
    if kind is torch.dtype:
        return TYPES[value]
    if kind is float:
        return int(struct.unpack("q", struct.pack("d", value))[0])
    return 0 if value is None else ctypes.addressof(value)


def _torch_threads() -> list[int | None]:
    """Return two functions of torch's stable C interface, from a library that its extension module links."""
    linked = ctypes.CDLL(torch._C.__file__)
    functions = linked.torch_parallel_for, linked.torch_get_num_threads
    return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
