import os
from pathlib import Path

import pytest
import torch

from hwqat_cpu import library

if folder := os.environ.get("HWQAT_SANITIZED_KERNELS"):
    library.FOLDER = Path(folder)


def pytest_generate_tests(metafunc):
    """`isa` is the library of each instruction set that this CPU runs."""
    if "isa" in metafunc.fixturenames:
        assert library.libraries(), f"there are no kernels in {library.FOLDER}"
        metafunc.parametrize("isa", library.libraries(), ids=lambda one: one.instruction_set)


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
