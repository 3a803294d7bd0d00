"""Every kernel that a backend offers, against the reference, over shapes and dtypes."""

import pytest
import torch

from hwqat.quant.schemes import ASYMMETRIC, SCHEMES, make_scheme
from hwqat.quant.self_check import KERNELS, Trial

# out, in, rows or tokens, group size, scale dtype
LAYERS = (
    (64, 64, 19, 32, torch.float32),
    (8, 32, 1, 32, torch.float32),  # one group fills the row
    (50, 96, 7, 32, torch.bfloat16),  # no multiple of 8
    (24, 576, 40, 64, torch.float16),
    (16, 1280, 16, 128, torch.bfloat16),
    (32, 512, 17, 256, torch.float32),
    (7, 60, 5, 20, torch.float32),  # no power of two
    (65544, 32, 4, 32, torch.float32),  # the head of a large vocabulary
)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", [*SCHEMES, "w4a8-asym", "w4a16-asym"])
def test_kernel(backend, name, kernel, dtype):
    tried = False
    for out_features, in_features, rows, group_size, scale_dtype in LAYERS:
        plain = SCHEMES[name.removesuffix(ASYMMETRIC)]
        scheme = make_scheme(
            name, None if plain.is_standard else plain.group_size and group_size, scale_dtype
        )
        if in_features % (scheme.group_size or 1):
            continue
        offer = backend.quant_kernels(scheme, in_features, out_features, dtype)
        if offer and getattr(offer, kernel):
            tried = True
            trial = Trial(scheme, out_features, in_features, dtype, backend.device, rows)
            if fault := trial.fault(offer, kernel):
                pytest.fail(f"{scheme}, on a {out_features} by {in_features} layer: {fault}")
    if not tried:
        pytest.skip("no native kernel, so the reference runs")
