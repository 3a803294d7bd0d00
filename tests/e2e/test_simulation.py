import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from warm_python import run_warm

HWQAT = Path(sys.executable).with_name("hwqat")


def call_cold(*command, **environment):
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def call(*command, **environment):
    return run_warm([sys.executable, *command], os.environ | environment)


def test_qat_runs_through_the_npu_plugin_on_its_stand_in(assets, tmp_path):
    settings = assets.training(assets.text) | {"dtype": "auto", "output_dir": tmp_path / "out"}
    settings |= {"quant.calibration_tokens": 128}
    run = call(
        HWQAT,
        "run",
        "qat",
        "--device",
        "npu",
        *(f"{k}={v}" for k, v in settings.items()),
        HWQAT_SIMULATE="npu",
    )
    assert run.returncode == 0, run.stderr
    report = json.loads((tmp_path / "out/report.json").read_text())
    plan = report["plan"]["decisions"]
    assert (report["backend"], plan["dtype"]) == ("npu", "bf16")
    assert "simulated" in plan["device"]
    assert "packed int4" in plan["kernels"]
    assert "fused" in plan["optimizer"]
    assert report["speed"]["peak_memory_bytes"] > 0


def test_the_simulated_device_and_the_interpreted_triton_kernels():
    pytest.importorskip("triton")
    checks = sorted(Path(__file__).parent.glob("on_simulated_device/*.py"))
    command = sys.executable, "-m", "pytest", "-q", "--noconftest", *checks
    # Collecting them imports Triton, before the simulation can ask for its interpreter.
    run = call_cold(*command, HWQAT_SIMULATE="cuda", TRITON_INTERPRET="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert run.returncode == 0, run.stdout


def test_every_scheme_runs_beside_a_broken_torch_npu_and_without_triton(assets, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    script = f"""
import os, sys
os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
sys.modules.update(triton=None, bitsandbytes=None, mslk=None)
import hwqat
for scheme in "w4a8", "w4a16", "w8a8":
    settings = {{"quant.scheme": scheme, "quant.kernels": "reference", "quant.calibration_tokens": 128}}
    settings["output_dir"] = os.path.join({str(tmp_path)!r}, scheme)
    hwqat.run("qat", "cpu", {assets.training(assets.text)!r} | settings)
"""
    run = call_cold(sys.executable, "-c", script, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert run.returncode == 0, run.stderr
    assert len(list(tmp_path.glob("w*/model/model.safetensors"))) == 3


def test_a_new_plugin_installs_and_passes_with_the_tutorials_kernel(tmp_path, request, check_backends):
    project, site = tmp_path / "project", tmp_path / "site"
    assert call(HWQAT, "backends", "new", "acme", "--dir", project).returncode == 0
    tutorial = (request.config.rootpath / "docs/writing-a-backend.md").read_text()
    with (project / "hwqat_acme/plugin.py").open("a") as plugin:
        plugin.write(tutorial.split("```python")[-1].partition("```")[0])
    options = "--no-deps", "--no-build-isolation", "--no-index", f"--target={site}"
    install = call_cold(sys.executable, "-m", "pip", "install", *options, project)
    assert install.returncode == 0, install.stderr
    result, backends = check_backends(site, "acme", "--simulate=acme", "-k", "not recipe")
    assert result.exit_code == 0, result.output
    for backend in backends:
        passed = {result["check"] for result in backend["results"] if result["status"] == "passed"}
        assert {"kernel[bf16-w8a8-packed_linear]", "fused_optimizer_steps[fp32-adamw]"} <= passed


def test_the_simulated_mps_refuses_what_a_mac_lacks_and_so_does_the_plan(assets, tmp_path):
    settings = assets.training(assets.text) | {"optimizer.name": "adamw-fp8", "output_dir": str(tmp_path)}
    script = f"""
import hwqat, pytest, torch
from hwqat.backend.discovery import select
x = torch.ones(32, 32, device=select("mps").device)
codes = x.char()
for lacking in x.double, lambda: x.to(torch.float8_e4m3fn), x.frexp, lambda: torch._int_mm(codes, codes):
    with pytest.raises(RuntimeError, match="does not support float|not implemented for simmps"):
        lacking()
with pytest.raises(hwqat.UserError, match="Use adamw-8bit"):
    hwqat.run("full", "mps", {settings!r}, dry_run=True)
"""
    run = call("-c", script, HWQAT_SIMULATE="mps")
    assert run.returncode == 0, run.stderr


def test_the_simulated_npu_refuses_an_operator_that_ascend_lacks():
    script = """
import pytest, torch
from hwqat.backend.discovery import select
x = torch.ones(2, 2, device=select("npu").device)
for lacking in x.copysign_, x.fmax, lambda x: torch.linalg.cholesky_ex(x), torch.special.i1:
    with pytest.raises(NotImplementedError, match="not implemented for npu"):
        lacking(x)
"""
    run = call("-c", script, HWQAT_SIMULATE="npu")
    assert run.returncode == 0, run.stderr
