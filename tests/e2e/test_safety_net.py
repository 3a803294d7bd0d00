"""Whatever a backend offers is self-checked, and what gets past that fails the conformance check."""

import pytest
import torch

import hwqat
from hwqat.backend.facade import Backend
from hwqat.kernels import reference
from hwqat.kernels.checked_backend import CheckedBackend
from hwqat.kernels.self_check import Trial
from hwqat.plan_log import PlanLog
from hwqat.plugin import BackendInfo, Capabilities, ModelKernels, Probe, QuantKernels, hookimpl
from hwqat.running import runner
from hwqat_conformance import test_recipes as conformance
from hwqat_cpu import plugin as cpu

pytestmark = pytest.mark.no_checkpoints


@pytest.fixture
def plug(monkeypatch):
    """Make a backend named acme of these hooks. It computes on the host."""

    def plug(**hooks):
        hooks["backend_info"] = lambda: BackendInfo(name="acme", device_type="cpu", api_version=1)
        hooks["probe"] = lambda: Probe(devices=("one",))
        backend = Backend(type("Plugin", (), {f"hwqat_{name}": hookimpl(f) for name, f in hooks.items()}))
        select = runner.select
        monkeypatch.setattr(runner, "select", lambda name: backend if name == "acme" else select(name))
        return backend

    return plug


def failed(report):
    return [note.split()[0] for note in report.plan.notes if "failed its self-check" in note]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda a, b: 0.5 * (a @ b),
        lambda a, b: a @ b * torch.nan,
        lambda a, b: a @ b.as_strided(b.shape, (b.shape[1], 1)),
        lambda a, b: a[:, : a.shape[1] // 8 * 8] @ b[: len(b) // 8 * 8],
    ],
    ids=["halved", "nan", "blind to strides", "whole tiles only"],
)
def test_a_wrong_matmul_is_dropped_and_the_reference_never_takes_one(plug, assets, wrong):
    plug(matmul=lambda: wrong)
    right, caught = (
        hwqat.run("eval", "acme", assets.measuring() | {"quant.kernels": one})
        for one in ("reference", "auto")
    )
    assert (failed(right), failed(caught)) == ([], ["matmul"])
    assert caught.quality.result.perplexity == pytest.approx(right.quality.result.perplexity, rel=1e-4)


def test_a_fused_step_that_does_nothing_is_dropped(run, monkeypatch):
    expected = run("full", "quant.kernels=reference").losses
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, **kwargs: None)
    caught = run("full", "quant.kernels=reference")
    assert failed(caught.report) == ["fused_optimizer"]
    assert caught.losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_compiler_is_taken_only_if_it_is_right(plug, factor):
    def compiler(graph, inputs):
        return lambda *xs: [factor * y for y in graph(*xs)]

    backend = plug(capabilities=lambda: Capabilities(compile_backend=compiler))
    assert CheckedBackend(backend, True, PlanLog()).compiler() is (compiler if factor == 1 else None)


def test_a_decoder_that_is_wrong_only_on_packed_layers_is_dropped(run, monkeypatch):
    def decoder(model):
        sign = 1 if isinstance(model.blocks[0].query.weight, torch.Tensor) else -1
        return lambda *step: sign * reference.decode(model, *step)

    expected = run("generate", "quant.kernels=reference").report.text
    monkeypatch.setattr(
        cpu, "hwqat_model_kernels", hookimpl(lambda: ModelKernels(name="odd", decoder=decoder))
    )
    caught = run("generate").report
    assert (failed(caught), caught.text) == (["decoder"], expected)


@pytest.fixture
def conform(assets, tmp_path):
    def conform(backend, recipe):
        """Raises as the check does, but a skip comes back as its reason."""
        try:
            return conformance.test_recipe(backend, recipe, assets, tmp_path, tmp_path / "found")
        except pytest.skip.Exception as unsupported:
            return str(unsupported)

    return conform


@pytest.mark.parametrize("recipe", ["eval", "qat-lora"])
def test_conformance_fails_on_nan_that_the_self_check_missed(plug, conform, monkeypatch, recipe):
    def pack(weight):
        return lambda x: x @ weight.dequantize(x.dtype).T * torch.nan

    monkeypatch.setattr(Trial, "fault", lambda *_: None)
    with pytest.raises((AssertionError, hwqat.UserError, hwqat.RunError), match=r"(?i)finite|nan"):
        conform(plug(quant_kernels=lambda: QuantKernels(name="nan", packed_linear=pack)), recipe)


def test_conformance_calls_only_a_plans_refusal_unsupported(plug, conform):
    def refuse():
        raise hwqat.UserError("no such layers here")

    assert conform(plug(model_kernels=refuse), "eval") == "no such layers here"
    with pytest.raises(hwqat.UserError, match="no such layers"):  # which eval asks only as it loads
        conform(plug(quant_kernels=refuse), "eval")


def test_conformance_fails_a_backend_on_which_a_step_does_nothing(plug, conform, monkeypatch):
    step = torch.optim.AdamW.step

    def only_fused(self):  # acme claims no fused step, and the CPU does
        return step(self) if self.defaults["fused"] else None

    monkeypatch.setattr(torch.optim.AdamW, "step", only_fused)
    monkeypatch.setattr(conformance, "DRIFTED", 1e9)  # so that only the weights can tell
    with pytest.raises(AssertionError, match="stray"):
        conform(plug(), "qat-lora")
