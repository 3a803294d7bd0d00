"""A `Library` whose calls go to an aarch64 process under qemu, so that the same tests hold the Arm kernels.

A kernel's arguments point to tensors and to structures, which point to more. All whose address Python has
taken are noted, and a call sends along those that it can reach.
"""

import ctypes
import os
import struct
import subprocess
from bisect import bisect_right
from functools import cache, cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from hwqat_cpu import decoder, library

# For each build, a CPU that has nothing newer, so that a stray instruction stops it.
CPUS = {"portable": "cortex-a53", "dotprod": "neoverse-n1", "i8mm": "max,sve=off,pauth=off"}
SYSROOT = "/usr/aarch64-linux-gnu"  # where Debian's cross-compiler has its C library

_exposed = WeakValueDictionary()  # storages and structures, by address


@cache
def _note_addresses():
    data_ptr, addressof = torch.Tensor.data_ptr, ctypes.addressof

    def of_tensor(tensor):
        if tensor.numel():
            _exposed[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return data_ptr(tensor)

    def of_structure(structure):
        _exposed[addressof(structure)] = structure
        return addressof(structure)

    torch.Tensor.data_ptr = of_tensor
    ctypes.addressof = decoder.addressof = of_structure


def _size(held):
    return held.nbytes() if isinstance(held, torch.UntypedStorage) else ctypes.sizeof(held)


def _gather(arguments):
    """One block of memory, where in it the pointers are, and the address, offset and size of each tensor."""
    exposed = dict(_exposed)
    starts, memory, offsets = sorted(exposed), bytearray(arguments), {}
    pointers, tensors, places = [], [], list(range(0, len(arguments), 8))
    for place in places:  # which grows
        (word,) = struct.unpack_from("q", memory, place)
        start = starts[bisect_right(starts, word) - 1]
        if not start <= word < start + (size := _size(exposed[start])):
            continue
        if start not in offsets:
            offset = offsets[start] = len(memory) + -len(memory) % 64
            memory += bytes(offset - len(memory)) + ctypes.string_at(start, size)
            if isinstance(exposed[start], torch.UntypedStorage):
                tensors.append((start, offset, size))
            else:
                places += range(offset, offset + size, 8)
        struct.pack_into("q", memory, place, offsets[start] + word - start)
        pointers.append(place)
    return memory, pointers, tensors


class OnQemu(library.Library):
    def __init__(self, instruction_set, folder, cpu=None):
        _note_addresses()
        self.name, self.instruction_set = f"{instruction_set} on qemu", instruction_set
        qemu = (
            "qemu-aarch64",
            "-cpu",
            cpu or CPUS[instruction_set],
            "-L",
            os.environ.get("QEMU_LD_PREFIX", SYSROOT),
        )
        self._command = (
            *qemu,
            Path(folder, "runner"),
            Path(folder, f"libkernels-{instruction_set}.so").resolve(),
        )

    @cached_property
    def _runner(self):
        """It ends when its input does."""
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, name, *arguments):
        memory, pointers, tensors = _gather(library.fields(arguments))
        sizes = torch.get_num_threads(), len(pointers), len(memory)
        self._runner.stdin.write(
            struct.pack(f"64s{3 + len(pointers)}q", f"hwqat_{name}".encode(), *sizes, *pointers)
        )
        self._runner.stdin.write(memory)
        self._runner.stdin.flush()
        answer = self._runner.stdout.read(8 + len(memory))
        if len(answer) < 8 + len(memory):
            raise ChildProcessError(f"{name} ended qemu with status {vars(self).pop('_runner').wait()}")
        for start, offset, size in tensors:
            ctypes.memmove(start, answer[8 + offset : 8 + offset + size], size)
        if any(answer[:8]):
            raise MemoryError
