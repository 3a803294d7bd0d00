"""Which build a CPU gets, and whose threads it runs on."""

import os
import re
import runpy
import time
from pathlib import Path

import psutil
import pytest
import torch

from emulation.on_qemu import CPUS, OnQemu
from hwqat_cpu import float_matmul, library

BUILD = runpy.run_path(str(Path(__file__).parents[2] / "backends/cpu/compile_kernels.py"))


def test_this_cpu_gets_the_builds_that_torch_finds_instructions_for():
    has = torch.cpu.get_capabilities()
    needs = {"portable": [], "avx2": ["avx2", "fma3", "f16c"], "avxvnni": ["avx2", "avx_vnni"]}
    needs |= {"avx512": ["avx512_vnni", "avx512_vl"], "dotprod": ["dot"], "i8mm": ["dot", "i8mm"]}
    assert library.Library("portable").runnable() == [
        name for name in needs if all(map(has.get, needs[name]))
    ]


@pytest.mark.parametrize("widest", CPUS)
def test_each_arm_cpu_gets_the_builds_that_it_can_run(widest):
    if not (folder := os.environ.get("HWQAT_ARM_KERNELS")):
        pytest.skip("make test-arm runs this")
    assert OnQemu("portable", folder, CPUS[widest]).runnable() == list(CPUS)[: list(CPUS).index(widest) + 1]


def test_builds_share_only_the_files_that_know_no_dot_product():
    def includes(path):
        names = re.findall(r'#include "(.*)"', path.read_text())
        return {*names, *(deeper for name in names for deeper in includes(path.with_name(name)))}

    assert {path.name for path in BUILD["SOURCES"].glob("*.c") if "dot.h" in includes(path)} == {
        *BUILD["WITH_DOT"]
    }


def test_the_kernels_work_on_all_of_torchs_threads_and_start_none(on_threads):
    def seconds():
        return {thread.id: thread.user_time for thread in psutil.Process().threads()}

    def work():
        x = torch.ones(1024, 1024) + 1  # for which torch starts its threads
        before, own = seconds(), time.thread_time()
        while time.thread_time() < own + 0.3:
            float_matmul.native_matmul(library.libraries()[0], x, x)
        return before, seconds()

    before, after = on_threads(3, work)
    assert after.keys() <= before.keys()
    busy = {thread for thread in after if after[thread] > before[thread] + 0.05}
    assert len(busy) >= 3
