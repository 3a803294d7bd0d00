from dataclasses import replace
from functools import partial

import pytest
import torch

from hwqat.backend import discovery
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels.device import DTYPES
from hwqat.kernels.layer_trial import LAYER_KERNELS, LayerTrial
from hwqat.kernels.self_check import passing
from hwqat.plan_log import PlanLog
from hwqat.plugin import QuantKernels, fake_quantize_activations, quantize_activations
from shortcuts import quantize_on_grid

pytestmark = pytest.mark.arithmetic

KERNELS = "quantize_weight", "quantize_on_grid", "quantize_activations", "packed_linear"
NAMES = [name for name, grid in GRIDS.items() if grid.scheme.symmetric]  # those kernels take no offsets


def sound_kernels(scheme, dtype):
    def packed(weight):
        # Rounded at each stage, as vendors' kernels are.
        matrix = replace(weight, scales=weight.scales.to(dtype)).dequantize(dtype)
        return lambda x: fake_quantize_activations(x, scheme, dtype) @ matrix.T

    return QuantKernels(
        name="mock",
        quantize_weight=grid_of(scheme).encode,
        quantize_on_grid=partial(quantize_on_grid, scheme=scheme),
        quantize_activations=partial(quantize_activations, scheme=scheme),
        packed_linear=packed,
    )


def self_check(offer, scheme, width, dtype):
    log, trial = PlanLog(), LayerTrial(DTYPES[dtype], torch.device("cpu"), grid_of(scheme), 48, width)
    return passing(offer, LAYER_KERNELS, trial, {}, log), log.for_report()["notes"]


def checked(name, dtype, width=128, **faults):
    """The kernels that survive, and the plan's notes. A fault maps a sound kernel to a faulty one."""
    offer = sound_kernels(make_scheme(name), DTYPES[dtype])
    offer = replace(offer, **{kernel: fault(getattr(offer, kernel)) for kernel, fault in faults.items()})
    offer, notes = self_check(offer, make_scheme(name), width, dtype)
    return {k for k in KERNELS if getattr(offer, k)}, notes


@pytest.mark.parametrize("width", [32, 576, 14336])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_sound_kernels_pass(name, dtype, width):
    width += -width % GRIDS[name].block_size
    assert checked(name, dtype, width) == (set(KERNELS), [])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_a_packed_kernel_whose_codes_are_off_by_one_is_dropped(name, dtype):
    def off_by_one(pack):
        return lambda weight: pack(replace(weight, codes=weight.codes.clamp(max=126) + 1))

    left, notes = checked(name, dtype, 256, packed_linear=off_by_one)
    assert left == set(KERNELS) - {"packed_linear"}
    assert "values differ" in notes[0]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda steps, scales: (steps.abs(), scales.abs()),
        lambda steps, scales: (scales, scales),
        lambda steps, scales: (steps, steps),
    ],
)
def test_a_grid_kernel_that_drops_signs_or_confuses_steps_and_scales_is_dropped(mistake):
    left, _ = checked(
        "w4a8", "bf16", quantize_on_grid=lambda kernel: lambda x, *grid: kernel(x, *mistake(*grid))
    )
    assert left == set(KERNELS) - {"quantize_on_grid"}


def test_a_grid_kernel_is_not_trusted_with_zero_points_for_which_it_has_no_place():
    assert checked("w4a16-asym", "fp32")[0] == set(KERNELS) - {"quantize_on_grid"}


def changed(coded, part, change):
    return replace(coded, **{part: change(getattr(coded, part))})


def raises(kernel):
    def run(x):
        raise RuntimeError("no kernel image\nfor this card")

    return run


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raises, "(RuntimeError: no kernel image)"),
        (lambda kernel: lambda x: changed(kernel(x), "codes", lambda _: x.to(torch.int8)), "values differ"),
        (
            lambda kernel: lambda x: changed(kernel(x), "codes", torch.Tensor.float),
            "wrong shape, dtype or device",
        ),
        (lambda kernel: lambda x: (kernel(x), x.zero_())[0], "changes its input"),
        (lambda kernel: lambda x: kernel(x.bfloat16()), "values differ"),
        (lambda kernel: lambda x: kernel(x * (1 if x.dtype == torch.float32 else 2)), "values differ"),
        (
            lambda kernel: lambda x: changed(kernel(x), "scales", lambda y: y / x.any(1, True)),
            "values differ",
        ),
    ],
    ids=["raises", "identity", "dtype", "in place", "rounds fp32 first", "wrong on bf16", "NaN on zeros"],
)
@pytest.mark.parametrize("kernel", ["quantize_weight", "quantize_activations"])
def test_a_faulty_training_kernel_is_dropped_with_its_reason(kernel, fault, reason):
    left, notes = checked("w4a8", "bf16", **{kernel: fault})
    assert left == set(KERNELS) - {kernel}
    assert len(notes) == 1
    assert reason in notes[0]


def test_a_packed_kernel_that_refuses_one_token_is_dropped():
    def needs_a_batch(pack):
        return lambda weight: lambda x: (pack(weight) if len(x) > 16 else raises(None))(x)

    assert "packed_linear" not in checked("w8a8", "fp32", packed_linear=needs_a_batch)[0]


def without_zero_points(x):
    return replace(x, zero_points=torch.zeros_like(x.zero_points))


@pytest.mark.parametrize(
    "spoil", [lambda b: replace(b, zero_points=None), lambda b: replace(b, scales=b.scales.abs())]
)
def test_a_rounded_gradient_that_misreads_the_codes_is_dropped(spoil):
    scheme = make_scheme("w4a8")
    offer = discovery.select("cpu").quant_kernels(scheme, 128, 48, torch.float32).variants[-1]
    faulty = replace(offer, rounded_gradient=lambda grad, b: offer.rounded_gradient(grad, spoil(b)))
    assert self_check(offer, scheme, 128, "fp32")[0].rounded_gradient
    assert not self_check(faulty, scheme, 128, "fp32")[0].rounded_gradient


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("quantize_weight", lambda run: lambda weight: run(weight.bfloat16())),
        ("quantize_on_grid", lambda run: lambda weight, steps, scales: run(weight, scales, scales)),
        ("quantize_activations", lambda run: lambda x: without_zero_points(run(x))),
        ("dequantize", lambda run: lambda coded: run(replace(coded, zero_points=None))),
        ("integer_product", lambda run: lambda x, weight: run(without_zero_points(x), weight)),
        (
            "integer_product",
            lambda run: lambda x, weight: run(x, replace(weight, scales=weight.scales.abs())),
        ),
        ("scale_gradient", lambda run: lambda grad, weight: run(grad, weight) * weight.scales),
        ("int8_input_gradient", lambda run: lambda grad, weight, noise: run(grad, weight, noise * 0)),
        ("int8_weight_gradient", lambda run: lambda grad, x, noise: run(grad, without_zero_points(x), noise)),
    ],
)
def test_a_faulty_kernel_on_codes_is_dropped(kernel, fault, dtype):
    scheme = make_scheme("w4a8")
    offer = discovery.select("cpu").quant_kernels(scheme, 128, 48, DTYPES[dtype]).variants[-1]
    left, notes = self_check(replace(offer, **{kernel: fault(getattr(offer, kernel))}), scheme, 128, dtype)
    assert [name for name, value in vars(left).items() if value is None and getattr(offer, name)] == [kernel]
    assert "values differ" in notes[-1]
