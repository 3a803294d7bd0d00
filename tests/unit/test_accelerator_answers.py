"""The answers that depend on the card or the build of torch, which the simulation holds fixed."""

import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torchgen

from hwqat.backend.facade import Backend
from hwqat.grids.schemes import GRIDS, make_scheme
from hwqat_cuda import plugin as cuda
from hwqat_mps import plugin as mps
from hwqat_npu import plugin as npu
from hwqat_simulated.mps_missing import MISSING
from hwqat_xpu import plugin as xpu


def fit_gpu(monkeypatch, major):
    module = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_name=lambda index: f"card {index}",
        get_device_properties=lambda device: SimpleNamespace(major=major, is_integrated=0),
    )
    monkeypatch.setattr(cuda, "cuda", module)
    return Backend(cuda)


def test_a_rocm_build_runs_through_cuda_and_says_so(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    probe = fit_gpu(monkeypatch, 9).probe
    assert probe.devices == ("card 0", "card 1")
    assert "ROCm 7.1" in probe.notes[0]


@pytest.mark.parametrize(("major", "modern"), [(7, False), (8, True)])
def test_cards_before_ampere_get_neither_bf16_nor_packed_kernels(monkeypatch, major, modern):
    pytest.importorskip("triton")
    backend = fit_gpu(monkeypatch, major)
    assert ("bf16" in backend.capabilities.dtypes) == modern
    assert bool(backend.solver_kernels().add_products) == modern
    for name in ("w4a16", "w8a8", "q4_0"):
        assert bool(backend.quant_kernels(make_scheme(name), 64, 64, torch.bfloat16).packed_linear) == modern


def test_without_triton_the_plan_is_told(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    offer = fit_gpu(monkeypatch, 8).quant_kernels(make_scheme("w4a8"), 64, 64, torch.float32)
    assert (offer.name, offer.quantize_weight) == ("reference", None)
    assert "Triton is not installed" in offer.note
    assert fit_gpu(monkeypatch, 8).solver_kernels() is None


@pytest.mark.parametrize("int4", [cuda.int4, xpu.int4])
def test_the_vendors_int4_matmul_gets_no_grid_that_it_would_misread(int4):
    assert [name for name in GRIDS if int4.fits(make_scheme(name), torch.bfloat16)] == ["w4a8", "w4a16"]


@pytest.mark.parametrize(
    ("plugin", "offloaded"),
    [(cuda, "cuda:nccl,cpu:gloo"), (xpu, "xpu:xccl,cpu:gloo"), (npu, "npu:hccl,cpu:gloo")],
)
@pytest.mark.parametrize("built", [True, False])
def test_collectives_are_named_only_where_they_are_built(monkeypatch, plugin, offloaded, built):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: built)
    monkeypatch.setattr(torch.distributed, "is_xccl_available", lambda: built)
    torch_npu = SimpleNamespace(distributed=SimpleNamespace(is_hccl_available=lambda: built))
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    answers = Backend(plugin).dist_backend(False), Backend(plugin).dist_backend(True)
    assert answers == ((offloaded.split(",")[0].split(":")[1], offloaded) if built else (None, None))


@pytest.mark.parametrize("plugin", [mps, npu, xpu])
def test_a_fused_step_that_raises_or_does_nothing_is_not_claimed(monkeypatch, plugin):
    def claimed():
        return plugin.hwqat_fused_optimizer("adamw", torch.float32, torch.device("cpu"))

    def absent(*args, **kwargs):
        raise NotImplementedError

    assert claimed()
    for kernel in (absent, lambda *args, **kwargs: None):
        monkeypatch.setattr(torch, "_fused_adamw_", kernel)
        assert not claimed()


def fit_mac(monkeypatch, name="Apple M4 Pro", macos=(15, 1)):
    """With torch's own functions and signatures, and nothing behind them."""
    metal, module, accelerator = map(create_autospec, (torch.backends.mps, torch.mps, torch.accelerator))
    metal.is_available = lambda: True  # torch caches these three, which hides their signatures
    metal.get_name = lambda: name
    metal.is_macos_or_newer = lambda major, minor: macos >= (major, minor)
    module.recommended_max_memory.return_value = 12_000
    module.driver_allocated_memory.return_value = 3_000
    module.current_allocated_memory.return_value = 2_000
    accelerator.memory_stats.return_value = {"allocated_bytes.all.peak": 2_500}
    for key, value in {"metal": metal, "mps": module, "accelerator": accelerator}.items():
        monkeypatch.setattr(mps, key, value)
    return Backend(mps)


@pytest.mark.parametrize(
    ("name", "macos", "has_bf16", "is_fast"),
    [
        ("Apple M4 Pro", (15, 1), True, True),
        ("Apple M2 Max", (15, 1), True, False),
        ("Apple M3", (13, 6), False, False),
    ],
)
def test_a_mac_takes_bf16_only_where_it_is_native(monkeypatch, name, macos, has_bf16, is_fast):
    backend = fit_mac(monkeypatch, name, macos)
    assert (backend.probe.devices, backend.dist_backend(False)) == ((name,), None)
    assert ("bf16" in backend.capabilities.dtypes, "bf16" in backend.capabilities.fast_dtypes) == (
        has_bf16,
        is_fast,
    )


def test_a_mac_is_called_as_torch_mps_is_and_shares_its_memory_with_other_programs(monkeypatch):
    backend = fit_mac(monkeypatch)
    for action in backend.activate, backend.synchronize, backend.release_memory, mps.hwqat_reset_peak_memory:
        action()
    mps.accelerator.reset_peak_memory_stats.assert_called_once()
    for available, free in (20_000, 9_000), (4_000, 4_000):
        monkeypatch.setattr("psutil.virtual_memory", lambda left=available: SimpleNamespace(available=left))
        stats = backend.raw_memory_stats()
        assert (stats.allocated, stats.peak_allocated, stats.total, stats.free) == (
            2_000,
            2_500,
            12_000,
            free,
        )
    mps.accelerator.memory_stats.side_effect = RuntimeError  # as in a torch whose allocator keeps none
    assert (backend.raw_memory_stats().allocated, backend.raw_memory_stats().peak_allocated) == (2_000, None)


def test_what_the_simulated_mps_lacks_has_no_kernel_in_torchs_own_table():
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the list is torch 2.13's")
    table = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = [
        (entry.partition("(")[0].partition(".")[0].rstrip("_"), entry)
        for entry in table.split("\n- func: ")[1:]
    ]
    for pattern in MISSING:
        found = [entry for name, entry in entries if fnmatchcase(name, pattern)]
        assert found, pattern
        assert not any(re.search(r"^    [\w, ]*\bMPS\b[\w, ]*:", entry, re.MULTILINE) for entry in found), (
            pattern
        )
