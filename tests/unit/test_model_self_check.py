"""The self-check of `ModelKernels` passes the reference and drops what differs from it."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hwqat.kernels import reference
from hwqat.kernels.model_trial import MODEL_KERNELS
from hwqat.plan_log import PlanLog
from hwqat.plugin import ModelKernels, hookimpl
from hwqat_cpu import plugin as cpu
from shortcuts import on_cpu

pytestmark = pytest.mark.arithmetic

SOUND = ModelKernels(
    name="mock",
    rms_norm=reference.rms_norm,
    swiglu=reference.swiglu,
    rotary=reference.rotary,
    attention=reference.attention,
    token_losses=reference.token_losses,
    decoder=lambda model: partial(reference.decode, model),
    int8_linear=lambda weight: lambda x: x @ weight.T,
    int8_matmul=torch.mm,
)


def without_key_norms(model):
    return SOUND.decoder(replace(model, blocks=[replace(block, key_norm=None) for block in model.blocks]))


def forgetful(model):
    return lambda hidden, cos, sin, cache, at: SOUND.decoder(model)(
        hidden, cos, sin, [x.clone() for x in cache], at
    )


FAULTS = {
    "ignores eps": ("rms_norm", lambda x, weight, eps: reference.rms_norm(x, weight, 1e-6)),
    "no weight gradient": (
        "rms_norm",
        lambda x, weight, eps: reference.rms_norm(x, weight.detach() + 0 * weight, eps),
    ),
    "swapped": ("swiglu", lambda gate, up: reference.swiglu(up, gate)),
    "turns the other way": ("rotary", lambda x, cos, sin: reference.rotary(x, cos, -sin)),
    "default scale": ("attention", lambda query, key, value, _: reference.attention(query, key, value, None)),
    "wrong key heads": (
        "attention",
        lambda q, k, v, scale: reference.attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), scale),
    ),
    "ignores the share": ("token_losses", lambda *given: reference.token_losses(*given[:3], 0.0)),
    "no key norm": ("decoder", without_key_norms),
    "does not write the cache": ("decoder", forgetful),
    "overflows": ("int8_linear", lambda weight: lambda x: (x @ weight.T).clamp(max=1000)),
    "drops the last terms": ("int8_matmul", lambda a, b: a[:, :128] @ b[:128]),
}


def surviving(monkeypatch, offer, dtype):
    monkeypatch.setattr(cpu, "hwqat_model_kernels", hookimpl(lambda: offer))
    log = PlanLog()
    kernels, notes = on_cpu(dtype, log=log).model_kernels, log.for_report()["notes"]
    return {name for name in MODEL_KERNELS if getattr(kernels, name)}, [
        note for note in notes if "self-check" in note
    ]


def test_the_reference_passes(monkeypatch):
    assert surviving(monkeypatch, SOUND, "fp32") == (set(MODEL_KERNELS), [])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_dropped(monkeypatch, fault, dtype):
    kernel, faulty = FAULTS[fault]
    left, notes = surviving(monkeypatch, replace(SOUND, **{kernel: faulty}), dtype)
    assert left == set(MODEL_KERNELS) - {kernel}
    assert "values differ" in notes[0]


def test_a_decoder_that_declines_the_trial_is_not_trusted_with_another_model(monkeypatch):
    left, notes = surviving(monkeypatch, replace(SOUND, decoder=lambda model: None), "fp32")
    assert left == set(MODEL_KERNELS) - {"decoder"}
    assert "takes none of the trial's inputs" in notes[0]


def test_the_check_leaves_the_random_state_alone(monkeypatch):
    state = torch.get_rng_state()
    surviving(monkeypatch, SOUND, "fp32")
    assert torch.equal(torch.get_rng_state(), state)
