"""Each hook's contract: whatever a backend claims is tried."""

import gc
import json

import pytest
import torch
import torch.distributed as dist

from hwqat.backend import fused
from hwqat.kernels.checked_backend import Offer, OfferTrial
from hwqat.kernels.device import DTYPES
from hwqat.plugin import BackendInfo, Capabilities, MemoryStats, Probe

BLOCK = 64 * 2**20  # bytes: far above what else a process allocates meanwhile


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_product(result, a, b, dtype):
    assert (result.dtype, result.device) == (dtype, a.device)
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    expected = a.cpu().to(dtype).float() @ b.cpu().to(dtype).float()
    torch.testing.assert_close(result.cpu().float(), expected, rtol=tolerance, atol=tolerance)


def assert_passes(backend, dtype, **offered):
    """The self-check that a run makes."""
    if fault := OfferTrial(dtype, backend.device).fault(Offer(backend.name, **offered), *offered):
        pytest.fail(fault)


def test_info_and_probe_name_a_working_device(backend):
    assert isinstance(backend.info, BackendInfo)
    assert isinstance(backend.probe, Probe)
    assert isinstance(backend.probe.devices, tuple)
    assert all(isinstance(name, str) and name for name in backend.probe.devices)
    x = torch.arange(4, device=backend.device) * 2
    backend.synchronize()
    assert (x.device, x.tolist()) == (backend.device, [0, 2, 4, 6])


def test_capabilities_are_consistent(backend):
    capabilities = backend.capabilities
    assert isinstance(capabilities, Capabilities)
    assert "fp32" in capabilities.dtypes
    assert set(capabilities.fast_dtypes) <= set(capabilities.dtypes) <= set(DTYPES)


def test_claimed_dtype_computes(backend, dtype):
    a, b = random(24, 32).to(backend.device), random(32, 16, seed=1).to(backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        result = a @ b
    assert_product(result, a, b, dtype)


def test_matmul_takes_transposed_operands(backend, dtype):
    assert_passes(backend, dtype, matmul=backend.matmul(dtype) or torch.mm)


def test_int16_matmul_is_close_and_never_overflows(backend):
    if not (matmul := backend.int16_matmul()):
        pytest.skip("no int16 matmul")
    assert_passes(backend, torch.float32, int16_matmul=matmul)


def test_compile_backend_compiles(backend):
    if not backend.capabilities.compile_backend:
        pytest.skip("no compile backend")
    assert_passes(backend, torch.float32, compile_backend=backend.capabilities.compile_backend)


def test_pinned_memory_copies(backend):
    if not backend.capabilities.pinned_memory:
        pytest.skip("no pinned memory")
    x, pinned = random(1024), torch.empty(1024, pin_memory=True)
    pinned.copy_(x.to(backend.device), non_blocking=True)
    backend.synchronize()
    assert pinned.is_pinned()
    assert torch.equal(pinned, x)


def test_streams_order_work(backend):
    if not backend.capabilities.streams:
        pytest.skip("no streams")
    module = torch.get_device_module(backend.device)
    side, done = module.Stream(), module.Event()
    with module.stream(side):
        x = torch.ones(2**20, device=backend.device) * 2
        done.record(side)
    module.current_stream().wait_event(done)
    assert x.sum().item() == 2**21


def memory(backend, field):
    """Asks the plugin itself, because the facade hides a hook's errors from runs."""
    stats = backend.raw_memory_stats()
    assert isinstance(stats, MemoryStats)
    if getattr(stats, field) is None:
        pytest.skip("memory is not reported")
    return stats


def test_memory_counts_a_tensor(backend):
    block = torch.ones(BLOCK, dtype=torch.uint8, device=backend.device)
    stats = memory(backend, "allocated")
    assert stats.allocated >= block.nbytes
    for ceiling in (stats.peak_allocated, stats.reserved, stats.total):
        assert ceiling is None or ceiling >= stats.allocated


def test_memory_peak_holds_then_resets(backend):
    gc.collect()
    block = torch.ones(BLOCK, dtype=torch.uint8, device=backend.device)
    held = memory(backend, "peak_allocated").allocated or block.nbytes
    del block
    backend.synchronize()
    assert memory(backend, "peak_allocated").peak_allocated > held - BLOCK / 2, "the peak forgot a tensor"
    backend.reset_peak_memory()
    stats = memory(backend, "allocated")
    assert stats.peak_allocated < stats.allocated + BLOCK / 2, "the peak did not reset"


@pytest.mark.parametrize("optimizer", fused.OPTIMIZERS)
def test_fused_optimizer_steps(backend, optimizer, dtype):
    if not backend.fused_optimizer(optimizer, dtype):
        pytest.skip("not fused")
    assert_passes(backend, dtype, fused_optimizer=optimizer)


def test_adam_kernel_steps(backend, dtype):
    if not (kernel := backend.adam_kernel(dtype)):
        pytest.skip("no kernel for low-bit Adam")
    assert_passes(backend, dtype, adam_kernel=kernel)


@pytest.mark.parametrize("cpu_offload", [False, True], ids=["plain", "cpu_offload"])
def test_dist_backend_reduces(backend, cpu_offload):
    name = backend.dist_backend(cpu_offload)
    if name is None:
        pytest.skip("one device only")
    dist.init_process_group(name, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in [backend.device, "cpu"] if cpu_offload else [backend.device]:
            x = torch.arange(4.0, device=device)
            dist.all_reduce(x)
            assert x.tolist() == [0, 1, 2, 3]
    finally:
        dist.destroy_process_group()


def test_profiler_writes_a_trace(backend, tmp_path):
    profiler, path = backend.profiler(), tmp_path / "trace.json"
    x = random(8, 8).to(backend.device)
    with profiler.profile(
        activities=backend.profiler_activities(),
        schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
        on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
    ) as trace:
        for _ in range(3):
            torch.mm(x, x)
            backend.synchronize()
            trace.step()
    content = json.loads(path.read_text())
    events = content["traceEvents"] if isinstance(content, dict) else content
    assert "aten::mm" in {event.get("name") for event in events}


def test_rng_state_repeats_the_draws(backend):
    state = backend.rng_state()
    first, second = (torch.rand(16, device=backend.device).tolist() for _ in range(2))
    backend.set_rng_state(state)
    assert torch.rand(16, device=backend.device).tolist() == first != second
