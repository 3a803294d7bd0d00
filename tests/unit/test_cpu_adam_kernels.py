"""Adam's step in each instruction set. `make sanitize` runs these too."""

from functools import partial

import pytest
import torch

from hwqat.kernels import adam
from hwqat.kernels.checked_backend import Offer, OfferTrial
from hwqat.plugin import AdamStep, Moment
from hwqat_cpu.adam import adam_step

# With these, both moments are the gradient's alone.
FORGETFUL = AdamStep(number=1, lr=0.5, betas=(0.0, 0.0), eps=1e-8, weight_decay=0.0, decoupled=True)
FP8 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().tolist())


def blank(count, levels=FP8):
    return Moment(torch.zeros(count, dtype=torch.uint8), torch.zeros(count // 256), levels)


def fault(kernel, dtype=torch.float32):
    return OfferTrial(dtype, torch.device("cpu")).fault(Offer("", adam_kernel=kernel), "adam_kernel")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_step_equals_the_definition(isa, dtype):
    assert fault(partial(adam_step, isa), dtype) is None


def test_the_self_check_sees_moments_that_are_not_stored():
    def forgets(weight, grad, first, second, step):
        copy = Moment(second.codes.clone(), second.scales, second.levels)
        adam.adam_step(weight, grad, first, copy, step)

    assert fault(adam.adam_step) is None
    assert "moments differ" in fault(forgets)


@pytest.mark.parametrize(
    "levels", [FP8, tuple(torch.linspace(-1, 1, 256).pow(3).tolist())], ids=["fp8", "cubes"]
)
def test_values_on_and_beside_every_border_get_the_definitions_codes(isa, levels, on_threads):
    rising = torch.tensor(sorted(set(levels)))
    borders = (rising[:-1] + rising[1:]) / 2
    near = torch.stack([borders, borders.nextafter(rising[1:]), borders.nextafter(rising[:-1])])
    # Each block has the largest level, so its scale is 1.
    grad = torch.nn.functional.pad(near, (0, 256 - len(borders)), value=max(levels)).repeat(50, 1).flatten()
    found, expected = (
        (torch.ones_like(grad), grad, blank(len(grad), levels), blank(len(grad), levels)) for _ in "ab"
    )
    on_threads(3, lambda: adam_step(isa, *found, FORGETFUL))
    adam.adam_step(*expected, FORGETFUL)
    assert torch.equal(found[2].codes, expected[2].codes)
    assert torch.equal(found[3].codes, expected[3].codes)
    torch.testing.assert_close(found[0], expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_reaches_its_weight(isa, bad, dtype):
    weight, grad = torch.ones(2, 256, dtype=dtype)
    grad[7] = bad
    adam_step(isa, weight, grad, blank(256), blank(256), FORGETFUL)
    assert weight.isnan().nonzero().tolist() == [[7]]


def test_moments_that_do_not_fit_are_refused_before_the_c_reads_them(isa):
    crowded = tuple(torch.linspace(0.999, 1, 256).tolist())
    for second in blank(256), blank(512, FP8[:16]), blank(512, crowded), Moment(torch.zeros(511)):
        with pytest.raises(ValueError, match="expected"):
            adam_step(isa, torch.ones(512), torch.ones(512), blank(512), second, FORGETFUL)
