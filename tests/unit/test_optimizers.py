"""Low-bit state and stochastic rounding: by the CPU's kernel, by the definition, and by torchao's step."""

import pytest
import torch

from hwqat.backend.discovery import select
from hwqat.config.schema import Optimizer, TrainingConfig
from hwqat.kernels import adam
from hwqat.kernels.device import DeviceContext
from hwqat.plan_log import PlanLog
from hwqat.plugin import Capabilities
from hwqat.train.optimizer import OptimizerPlan, Updater
from hwqat.train.snapshot import Snapshot, write_snapshot

# For each kind of state: its bytes for a parameter, and how far its path may stray from fp32's.
LOW_BIT = {"8bit": (2.07, 0.05), "4bit": (1.08, 0.25), "fp8": (2.04, 0.05)}
NAMES = [f"{family}-{state}" for family in ("adamw", "adam") for state in LOW_BIT]
START, TARGET = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))


STEPS = "kernel", "definition"


def updater(name, start, by="kernel", **settings):
    backend = select("cpu")
    backend.capabilities = Capabilities()
    config, weight = (
        TrainingConfig(optimizer=Optimizer(name=name, lr=0.01, fused=by == "kernel", **settings)),
        torch.nn.Parameter(start.clone()),
    )
    how = OptimizerPlan(config, start.dtype, DeviceContext.open(backend, PlanLog()), PlanLog())
    assert not how.from_torchao or (how.kernel is adam.adam_step) == (by != "kernel")
    if by == "torchao":
        how.kernel = None
    return Updater([weight], how), weight


def descend(updater, weight, steps):
    for step in steps:
        updater.begin(0.01 / (1 + step / 10))
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        (weight - TARGET + noise).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            updater.finish()
    return weight.detach()


def state_tensors(optimizer):
    moments = [value for state in optimizer.state.values() for key, value in state.items() if key != "step"]
    return [getattr(moment, name) for moment in moments for name in moment.__tensor_flatten__()[0]]


@pytest.mark.parametrize("name", NAMES)
def test_low_bit_state_tracks_adamw_at_the_size_it_claims(name):
    size, tolerance = LOW_BIT[name.partition("-")[2]]
    low_bit, weight = updater(name, START)
    ours, exact = descend(low_bit, weight, range(20)), descend(*updater("adamw", START), range(20))
    assert 0 < (ours - exact).norm() / (exact - START).norm() < tolerance
    tables = 2 * 256 * 4  # each moment's table of levels
    assert sum(tensor.nbytes for tensor in state_tensors(low_bit.optimizer)) <= size * START.numel() + tables


@pytest.mark.parametrize("name", NAMES)
def test_low_bit_state_saves_and_loads_exactly(name, tmp_path):
    first, weight = updater(name, START)
    descend(first, weight, range(3))
    second, other = updater(name, START)
    write_snapshot(tmp_path, torch.nn.ParameterDict({"weight": weight}), first, select("cpu"), False)
    snapshot, model = Snapshot(tmp_path), torch.nn.ParameterDict({"weight": other})
    snapshot.restore_model(model)
    snapshot.restore_optimizer(model, second)
    before, after = (state_tensors(one.optimizer) for one in (first, second))
    assert [(t.dtype, t.nbytes) for t in before] == [(t.dtype, t.nbytes) for t in after]
    assert torch.equal(descend(first, weight, range(3, 6)), descend(second, other, range(3, 6)))


@pytest.mark.parametrize("by", STEPS)
@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_torchaos_step_stored_goes_on_as_it_would_have(name, by, tmp_path, monkeypatch):
    monkeypatch.setattr(adam, "PIECE", 3 * 1024)
    theirs, weight = updater(name, START, "torchao", weight_decay=0.5)
    before = descend(theirs, weight, range(3)).clone()
    write_snapshot(tmp_path, torch.nn.ParameterDict({"weight": weight}), theirs, select("cpu"), False)
    ours, other = updater(name, START, by, weight_decay=0.5)
    snapshot, model = Snapshot(tmp_path), torch.nn.ParameterDict({"weight": other})
    snapshot.restore_model(model)
    snapshot.restore_optimizer(model, ours)
    expected, found = descend(theirs, weight, range(3, 6)), descend(ours, other, range(3, 6))
    assert (found - expected).norm() < 2e-3 * (expected - before).norm()
    for key in "exp_avg", "exp_avg_sq":
        one, two = (by.optimizer.state[p][key].dequantize() for by, p in ((ours, other), (theirs, weight)))
        assert torch.isclose(one, two, rtol=1e-3, atol=0).float().mean() > 0.995


@pytest.mark.parametrize("rows", [64, 8])
def test_a_transposed_weight_takes_the_same_steps(rows):
    (plain, one), (turned, other) = (
        updater("adamw-8bit", x) for x in (START[:rows], START[:rows].T.contiguous().T)
    )
    assert not other.is_contiguous()
    for by, weight in 2 * [(plain, one), (turned, other)]:
        by.begin(0.01)
        (weight - TARGET[:rows]).square().sum().backward()
        by.finish()
    assert torch.equal(one, other)
    assert not torch.equal(one, START[:rows])


@pytest.mark.parametrize("by", STEPS)
@pytest.mark.parametrize("name", ["adamw", "adam", "adamw-8bit"])
def test_stochastic_rounding_is_unbiased(name, by):
    torch.manual_seed(0)
    pure, weight = updater(name, torch.full((512, 512), 1.5, dtype=torch.bfloat16), by)
    pure.begin(1e-3)  # an eighth of bf16's spacing here, which rounding to nearest would lose
    weight.sum().backward()
    pure.finish()
    assert weight.dtype == torch.bfloat16
    assert 1.5 - weight.double().mean().item() == pytest.approx(1e-3, rel=0.02)
