"""`quant.size` and `quant.bits`."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hwqat
from e2e.test_resume import Run
from hwqat.budget import allocation
from hwqat.recipe import find_recipe
from hwqat.targets.gguf.file import GgufFile
from hwqat.targets.mlx.folder import MlxFolder
from hwqat.targets.vllm.folder import VllmFolder
from hwqat.testing import make_model

pytestmark = pytest.mark.harmless_patches

QUICK = "quant.calibration_tokens=256", "data.max_eval_tokens=240"
THOROUGH = "quant.calibration_tokens=2048", "data.max_eval_tokens=480"


@pytest.fixture(autouse=True)
def no_slow_runtimes(monkeypatch):
    for target in MlxFolder, VllmFolder:
        monkeypatch.setattr(target, "missing_runtime", lambda _: "It is left out of this test.")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    return make_model(tmp_path_factory.mktemp("wide"), dtype=torch.bfloat16, **shape)


def written_bytes(made):
    path = Path(made.report.target.path if made.report.target else made.model)
    return sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))


def schemes(report):
    return {layer.name.rpartition(".")[2]: layer.scheme for layer in report.layers if layer.error is not None}


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ("target=llama.cpp quant.scheme=q4_k_m", 300_000),
        ("target=mlx quant.scheme=mlx4", 300_000),
        ("target=mlx quant.scheme=w4a16", 400_000),
        ("target=vllm quant.scheme=w4a16", 480_000),
        ("quant.scheme=w4a16 quant.symmetric=false", 400_000),
        ("quant.scheme=w4a8", 430_000),
        ("quant.scheme=q4_k_m", 300_000),
    ],
)
def test_the_weight_files_fill_the_budget_and_never_pass_it(run, wide, settings, size):
    made = run("quantize", f"model={wide}", f"quant.size={size}", *QUICK, *settings.split())
    planned = 1e6 * float(made.report.plan.decisions["size"].split()[0])
    assert 0.88 * size < written_bytes(made) <= size
    assert written_bytes(made) == pytest.approx(planned, abs=12_000)
    assert len(set(schemes(made.report).values())) > 1


def test_a_file_that_was_counted_too_small_is_warned_of(run, wide, monkeypatch):
    monkeypatch.setattr(GgufFile, "header_bytes", lambda _: -50_000)
    made = run(
        "quantize", f"model={wide}", "target=llama.cpp", "quant.scheme=q4_k_m", "quant.size=300000", *QUICK
    )
    assert f"is {written_bytes(made) - 300_000:,} bytes over its budget" in made.report.warnings[-1]


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("mixtral", "w4a16"), ("mixtral", "q4_k_m"), ("gpt2", "w4a16"), ("gemma2", "w4a16")],
)
def test_the_smallest_size_that_a_refusal_names_can_be_met(run, tmp_path, family, scheme):
    settings = (
        f"model={make_model(tmp_path / 'source', family, head_dim=16)}",
        f"quant.scheme={scheme}",
        *QUICK,
    )
    with pytest.raises(hwqat.UserError, match="cannot be met") as refusal:
        run("quantize", *settings, "quant.size=1kB", dry_run=True)
    size, bits = re.search(r"is quant.size=(\S+)MB, or quant.bits=(\S+)\.$", str(refusal.value)).groups()
    assert written_bytes(run("quantize", *settings, f"quant.size={size}MB")) <= 1e6 * float(size)
    run("quantize", *settings, f"quant.bits={bits}", dry_run=True)
    with pytest.raises(hwqat.UserError, match="cannot be met"):
        run("quantize", *settings, f"quant.bits={float(bits) - 0.02}", dry_run=True)


def test_the_bits_go_where_they_count_and_beat_one_scheme_for_all(run, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(
        folder := make_model(tmp_path / "source", num_hidden_layers=1)
    )
    model.model.layers[0].mlp.down_proj.weight.data *= 0.02  # so the MLP hardly matters
    model.save_pretrained(folder)
    settings = f"model={folder}", "quant.scheme=w4a16", "quant.embedding=float", *THOROUGH
    even = run("quantize", *settings)
    spent = run("quantize", *settings, f"quant.size={written_bytes(even) + 4000}")
    bits = {name: int(scheme[1]) for name, scheme in schemes(spent.report).items()}
    assert bits["up_proj"] < 4 < bits["o_proj"]
    assert spent.report.quality.result.kl < 0.7 * even.report.quality.result.kl


def test_the_estimate_is_near_the_measured_kl_and_falls_with_size(run):
    made = run("quantize", "quant.scheme=q5_0", "quant.bits=5.9", *THOROUGH)
    sizes, kls = zip(*((one.bytes, one.kl) for one in made.report.estimates), strict=True)
    assert (sorted(sizes), sorted(kls, reverse=True)) == (list(sizes), list(kls))
    here = next(kl for size, kl in zip(sizes, kls, strict=True) if size >= written_bytes(made))
    assert 0.4 < made.report.quality.result.kl / here < 2.5
    page = (made.folder / "report.html").read_text()
    assert "dashed line is an estimate" in page
    assert "would take an estimated" in page


def test_what_the_user_named_stays_as_named(run):
    named = "quant.layers=q_proj=w2a16", "quant.skip=v_proj", "quant.embedding=int8"
    found = schemes(run("quantize", "quant.scheme=w4a16", "quant.bits=12", *named, *QUICK).report)
    assert (found["q_proj"], found["k_proj"], found["embed_tokens"]) == ("w2a16", "w8a16", "w8a16")
    assert "v_proj" not in found


@pytest.mark.own_stages
def test_a_resumed_run_keeps_its_schemes_and_gives_the_same_bytes(assets, tmp_path, monkeypatch):
    config = find_recipe("qat").example(assets) | {"quant.scheme": "q5_0", "quant.bits": 6, "train.steps": 3}
    whole, broken = Run("qat", config, tmp_path / "whole"), Run("qat", config, tmp_path / "broken")
    whole.start()
    broken.stop_in(1)
    for file in broken.folder.glob(".stages/*/*"):
        file.write_text("damaged")
    monkeypatch.setattr(allocation, "estimate_losses", None)
    broken.start(resume=True)
    assert broken.files == whole.files


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("quant.size=1MB quant.bits=4", "one of them"),
        ("quant.size=1MB quant.init=rtn", "cannot work with quant.init=rtn"),
        ("quant.size=large", "quant.size"),
        ("quant.size=1,500MB", "one number and a unit"),
        ("quant.size=1GB500MB", "one number and a unit"),
        ("quant.bits=0", "quant.bits"),
    ],
)
def test_what_cannot_work_is_refused_in_the_plan(run, settings, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("quantize", *settings.split(), dry_run=True)


def test_the_library_refuses_a_budget(assets):
    with pytest.raises(hwqat.UserError, match=r"quant\.size needs data"):
        hwqat.prepare(AutoModelForCausalLM.from_pretrained(assets.model), size="1MB")
