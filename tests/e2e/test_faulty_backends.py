"""A run survives a backend's gaps and faults, and the conformance suite does not excuse them."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantParams
from hwqat.kernels.self_check import Trial
from hwqat.plugin import QuantKernels, hookimpl
from hwqat.recipe import recipe_names
from hwqat_conformance.updates import assert_same_update
from hwqat_cpu import plugin as cpu

pytestmark = pytest.mark.no_checkpoints

# The npu plugin on its stand-in, with one hook replaced.
HEAD = """
from dataclasses import replace
from functools import cache
import torch
from hwqat.plugin import *
from hwqat.grids.schemes import grid_of
from hwqat_npu import plugin
from hwqat_simulated.npu import npu

@hookimpl
def hwqat_backend_info():
    return BackendInfo(name=__name__, device_type="npu", api_version=1)

@cache
def start():
    vars(plugin).update({name: hook for name, hook in globals().items() if name.startswith("hwqat_")})
    return npu()
"""
UNSIGNED_CODES = """
@hookimpl
def hwqat_quant_kernels(scheme, in_features, out_features, dtype):
    import torch_npu
    def pack(weight):
        codes, scales = (weight.codes + 8).T, weight.scales.bfloat16().T
        offset, size = torch.full_like(scales, {offset}), 32 if len(scales) > 1 else 0
        matmul = torch_npu.npu_weight_quant_batchmatmul
        return lambda x: matmul(x, codes, scales, offset, antiquant_group_size=size)
    if (scheme.name, scheme.group_size, dtype) == ("w4a16", 32, torch.bfloat16) and out_features < 65536:
        return QuantKernels(name="unsigned", packed_linear=pack)
"""
FAULTS = {
    "sound": (UNSIGNED_CODES.format(offset=-8), None),
    "flipped_offset": (UNSIGNED_CODES.format(offset=8), "kernel[bf16-w4a16-packed_linear]"),
    "off_by_one": (
        """
@hookimpl
def hwqat_quant_kernels(scheme, dtype):
    def kernel(x):
        weight = grid_of(scheme).encode(x)
        return replace(weight, codes=weight.codes.clamp(min=-7))
    if (scheme.name, dtype) == ("w4a16", torch.float32):
        return QuantKernels(name="narrow", quantize_weight=kernel)
""",
        "kernel[fp32-w4a16-quantize_weight]",
    ),
    "false_fused": (
        """
def absent(*args, **kwargs):
    raise NotImplementedError("aten::_fused_adamw_")
torch._fused_adamw_ = absent

@hookimpl
def hwqat_fused_optimizer(dtype):
    return dtype == torch.float32
""",
        "fused_optimizer_steps[fp32-adamw]",
    ),
    "stuck_peak": ("@hookimpl\ndef hwqat_reset_peak_memory(): pass", "memory_peak_holds_then_resets"),
}


def test_each_wrong_backend_fails_conformance_at_its_fault(tmp_path, check_backends):
    for name, (source, _) in FAULTS.items():
        (tmp_path / f"{name}.py").write_text(HEAD + source)
    (info := tmp_path / "wrong-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wrong\nVersion: 1\n")
    lines = ["[hwqat.backends]", *(f"{name} = {name}" for name in FAULTS)]
    lines += ["[hwqat.simulations]", *(f"{name} = {name}:start" for name in FAULTS)]
    (info / "entry_points.txt").write_text("\n".join(lines))
    simulated = (f"--simulate={name}" for name in FAULTS)
    checks = "(w4a16 and not recipe) or peak or (fused and adamw)"
    run, backends = check_backends(tmp_path, *simulated, "-k", checks)
    assert run.exit_code == 1, run.output
    failed = {
        backend["name"]: [result["check"] for result in backend["results"] if result["status"] == "failed"]
        for backend in backends
    }
    assert failed == {name: [check] if check else [] for name, (_, check) in FAULTS.items()}, run.output


@pytest.mark.parametrize(("init", "name"), [("rtn", "quantize_weight"), ("calibrated", "quantize_on_grid")])
@pytest.mark.usefixtures("ships_trained")
def test_a_wrong_kernel_is_caught_in_a_real_run_and_the_result_is_right(run, monkeypatch, init, name):
    @hookimpl
    def off_by_one(scheme, dtype):
        def kernel(x, *params):
            weight = grid_of(scheme).encode(x, QuantParams(*params) if params else None)
            return replace(weight, codes=weight.codes + 1)

        return QuantKernels(name="wrong", **{name: kernel})

    right = run("qat", f"quant.init={init}", "quant.kernels=reference")
    monkeypatch.delattr(cpu, "hwqat_matmul")
    monkeypatch.setattr(cpu, "hwqat_quant_kernels", off_by_one)
    monkeypatch.delattr(cpu, "hwqat_model_kernels")
    monkeypatch.delattr(cpu, "hwqat_solver_kernels")
    caught = run("qat", f"quant.init={init}")
    assert any(f"{name} of wrong failed its self-check" in note for note in caught.report.plan.notes)
    assert caught.losses == right.losses
    torch.testing.assert_close(caught.weights, right.weights, rtol=0, atol=0)
    monkeypatch.setattr(Trial, "fault", lambda *_: None)  # unchecked, the kernel would have done harm
    assert run("qat", f"quant.init={init}").losses[0] > 2 * right.losses[0]


def test_without_fused_adamw_the_same_config_runs_and_says_so(run, monkeypatch, capsys):
    expected = run("full").losses
    assert "unfused one runs" not in capsys.readouterr().err
    monkeypatch.delattr(cpu, "hwqat_fused_optimizer")
    monkeypatch.delattr(torch, "_fused_adamw_")
    assert run("full").losses == pytest.approx(expected, rel=1e-4)
    assert capsys.readouterr().err.count("unfused one runs") == 1


@pytest.mark.parametrize("name", recipe_names())
@pytest.mark.harmless_patches
def test_every_recipe_finishes_when_memory_calls_raise(run, name, monkeypatch):
    @hookimpl
    def raises():
        raise RuntimeError("the driver cannot report memory")

    monkeypatch.setattr(cpu, "hwqat_memory_stats", raises)
    monkeypatch.setattr(cpu, "hwqat_reset_peak_memory", raises)
    report = run(name).report
    assert report.quality or report.text
    assert report.speed is None or report.speed.peak_memory_bytes is None


def test_conformance_tells_a_run_without_an_update_from_a_noisy_one(run):
    def folder(*overrides):
        return Path(run("qat-lora", "quant.init=rtn", *overrides).model).parent

    expected, still = folder("quant.kernels=reference"), folder("optimizer.lr=0")
    assert_same_update(folder(), expected, still)
    with pytest.raises(AssertionError, match="stray"):
        assert_same_update(folder("optimizer.lr=1e-9"), expected, still)
