"""What each accelerator's plugin says and does about its memory, with its vendor's module mocked."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from hwqat.backend.facade import Backend
from hwqat.memory.plan import MemoryPlan
from hwqat_cuda import plugin as cuda
from hwqat_mps import plugin as mps
from hwqat_npu import plugin as npu
from hwqat_xpu import plugin as xpu


@pytest.fixture
def vendor(monkeypatch):
    module = MagicMock()
    module.get_device_properties().configure_mock(major=8, is_integrated=0, is_integrated_gpu=False)
    for plugin, name in (cuda, "cuda"), (xpu, "xpu"), (mps, "mps"), (mps, "metal"):
        monkeypatch.setattr(plugin, name, module)
    monkeypatch.setitem(sys.modules, "torch_npu", MagicMock(npu=module))
    monkeypatch.setattr(Backend, "device", torch.device("meta"))
    return module


@pytest.mark.parametrize(("plugin", "is_shared"), [(cuda, False), (xpu, False), (npu, False), (mps, True)])
def test_memory_goes_back_between_stages_and_between_layers_only_if_it_is_shared(vendor, plugin, is_shared):
    memory = MemoryPlan(Backend(plugin))
    assert list(memory.each("ab")) == ["a", "b"]
    assert vendor.empty_cache.called == is_shared
    vendor.empty_cache.reset_mock()
    memory.release()
    vendor.empty_cache.assert_called_once_with()


@pytest.mark.parametrize("plugin", [cuda, xpu])
def test_an_integrated_gpu_shares_the_hosts_memory(vendor, plugin):
    vendor.get_device_properties().configure_mock(is_integrated=1, is_integrated_gpu=True)
    assert Backend(plugin).shares_host_memory
