"""The limits of a container or a batch job, read from mocks of their cgroup files."""

from math import inf

import pytest
import torch

from hwqat import host
from hwqat.backend.discovery import select
from hwqat.distributed import world

GB = 10**9


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": GB}, GB),
        ("0::/", {"memory.max": "max", "memory.high": GB}, GB),
        ("0::/job/step", {"job/memory.max": GB, "job/step/memory.max": "max", "other/memory.max": 1}, GB),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": GB}, GB),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GB}, GB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, inf),
        ("0::/", {}, inf),
    ],
)
def test_the_least_memory_limit_above_the_process_holds(cgroups, membership, files, limit):
    cgroups(membership, files)
    assert host.memory_limit() == limit
    assert (select("cpu").memory_stats().total == GB) == (limit == GB)


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/pod/one", {"pod/cpu.max": "150000 100000", "pod/one/cpu.max": "max 100000"}, 2),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_cpu_quota_is_a_number_of_cpus(cgroups, membership, files, count):
    cgroups(membership, files)
    assert host.cpu_count() == count


def test_a_run_takes_no_more_threads_than_its_quota_unless_the_user_says_so(cgroups, on_threads, monkeypatch):
    def threads():
        select("cpu").activate()
        return torch.get_num_threads()

    cgroups("0::/", {"cpu.max": "100000 100000"})
    assert on_threads(3, threads) == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert on_threads(3, threads) == 3


def test_slurms_tasks_share_their_machine(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "28")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x10),8")
    assert world.local_size() == 8
