"""The answers that depend on the card or the build of torch, which the simulation holds fixed."""

import sys
from types import SimpleNamespace

import pytest
import torch

from hwqat.backend.facade import Backend
from hwqat.grids.schemes import make_scheme
from hwqat_cuda import plugin as cuda
from hwqat_npu import plugin as npu
from hwqat_xpu import plugin as xpu


def fit_gpu(monkeypatch, major):
    module = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        get_device_name=lambda index: f"card {index}",
        get_device_properties=lambda device: SimpleNamespace(major=major),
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
    backend = fit_gpu(monkeypatch, major)
    assert ("bf16" in backend.capabilities.dtypes) == modern
    for name in ("w4a16", "w8a8"):
        assert bool(backend.quant_kernels(make_scheme(name), 64, 64, torch.bfloat16).packed_linear) == modern


def test_without_triton_the_plan_is_told(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    offer = fit_gpu(monkeypatch, 8).quant_kernels(make_scheme("w4a8"), 64, 64, torch.float32)
    assert (offer.name, offer.fake_quantize_weight) == ("reference", None)
    assert "Triton is not installed" in offer.note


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


@pytest.mark.parametrize("plugin", [npu, xpu])
def test_a_fused_step_that_raises_or_does_nothing_is_not_claimed(monkeypatch, plugin):
    def claimed():
        return plugin.hwqat_fused_optimizer("adamw", torch.float32, torch.device("cpu"))

    def absent(*args, **kwargs):
        raise NotImplementedError

    assert claimed()
    for kernel in (absent, lambda *args, **kwargs: None):
        monkeypatch.setattr(torch, "_fused_adamw_", kernel)
        assert not claimed()
