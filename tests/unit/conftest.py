import os
from functools import cache
from pathlib import Path

import pytest
import torch

from emulation.on_qemu import CPUS, OnQemu
from hwqat_cpu import library

ARM, SANITIZED = map(os.environ.get, ("HWQAT_ARM_KERNELS", "HWQAT_SANITIZED_KERNELS"))
if SANITIZED:
    library.FOLDER = Path(SANITIZED)


@cache
def builds():
    if ARM:
        return [OnQemu(name, ARM) for name in CPUS]
    found = {one.instruction_set: one for one in library.libraries()}
    assert found, f"there are no kernels in {library.FOLDER}"
    if SANITIZED and "avx2" in found:  # there AVX-VNNI's instruction is emulated
        found["avxvnni"] = library.Library("avxvnni")
    return list(found.values())


def pytest_generate_tests(metafunc):
    """`isa` is the library of each instruction set that this CPU runs, or that qemu does."""
    if "isa" in metafunc.fixturenames:
        names = {one.instruction_set for one in builds()}
        # These have all but their dot products from another build.
        repeats = {"avxvnni", "i8mm", *["portable"] * ("dotprod" in names)}
        wanted = names if metafunc.definition.get_closest_marker("dot_products") else names - repeats
        chosen = [one for one in builds() if one.instruction_set in wanted]
        metafunc.parametrize("isa", chosen, ids=lambda one: one.instruction_set)


@pytest.fixture
def on_threads():
    def on_threads(count, work):
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return work()
        finally:
            torch.set_num_threads(before)

    return on_threads
