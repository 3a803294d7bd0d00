"""Every kernel that a backend offers, against the reference, over shapes and dtypes."""

from itertools import product

import pytest
import torch

from hwqat.grids.schemes import ASYMMETRIC, GRIDS, grid_of, make_scheme
from hwqat.kernels import model_trial
from hwqat.kernels.layer_trial import LAYER_KERNELS, LayerTrial
from hwqat.kernels.self_check import UNCHECKED
from hwqat.kernels.solver import SOLVER_KERNELS
from hwqat.kernels.solver_trial import SolverTrial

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
# tokens, head size, heads, key heads
MODELS = ((1, 20, 3, 1), (37, 64, 4, 2), (65, 80, 2, 2), (530, 128, 2, 1))
# matrices, outputs, groups, group size, columns, tokens
SOLVED = ((1, 1, 1, 16, 1, 1), (3, 37, 3, 20, 8, 70), (1, 130, 9, 32, 128, 300), (2, 5, 1, 300, 65, 2100))


def offering(offer, kernel):
    """Those of an offer and its variants, such as instruction sets, that have the kernel."""
    return [one for one in (offer, *offer.variants) if getattr(one, kernel)] if offer else []


@pytest.mark.parametrize("kernel", LAYER_KERNELS)
@pytest.mark.parametrize("name", [*GRIDS, "w4a8-asym", "w4a16-asym"])
def test_kernel(backend, name, kernel, dtype):
    if GRIDS[name.removesuffix(ASYMMETRIC)].has_vectors:
        pytest.importorskip("gguf")  # which has the codebooks
    tried = False
    for out_features, in_features, rows, group_size, scale_dtype in LAYERS:
        plain = GRIDS[name.removesuffix(ASYMMETRIC)]
        scheme = make_scheme(
            name, plain.scheme.group_size and group_size if plain.is_adjustable else None, scale_dtype
        )
        if in_features % grid_of(scheme).block_size:
            continue
        offer = backend.quant_kernels(scheme, in_features, out_features, dtype)
        for variant in offering(offer, kernel):
            trial = LayerTrial(dtype, backend.device, grid_of(scheme), out_features, in_features, rows)
            fault = trial.fault(variant, kernel)
            tried |= fault != UNCHECKED
            if fault not in (None, UNCHECKED):
                pytest.fail(f"{variant.name}: {scheme}, on a {out_features} by {in_features} layer: {fault}")
    if not tried:
        pytest.skip("no native kernel, so the reference runs")


@pytest.mark.parametrize("kernel", model_trial.MODEL_KERNELS)
def test_model_kernel(backend, kernel, dtype):
    variants = offering(backend.model_kernels(dtype), kernel)
    if not variants:
        pytest.skip("no native kernel, so the model's own code runs")
    for variant, sizes in product(variants, MODELS):
        if fault := model_trial.ModelTrial(dtype, backend.device, *sizes).fault(variant, kernel):
            pytest.fail(f"{variant.name}, with (tokens, head size, heads, key heads) = {sizes}: {fault}")


@pytest.mark.parametrize("kernel", SOLVER_KERNELS)
def test_solver_kernel(backend, kernel, dtype):
    variants = offering(backend.solver_kernels(), kernel)
    if not variants:
        pytest.skip("no native kernel, so the reference runs")
    for variant, sizes in product(variants, SOLVED):
        if fault := (trial := SolverTrial(dtype, backend.device, *sizes)).fault(variant, kernel):
            pytest.fail(f"{variant.name}, in {trial}: {fault}")


@pytest.mark.parametrize("name", GRIDS)
def test_decoder_on_packed_layers(backend, name, dtype):
    scheme, variants = make_scheme(name, scale_dtype=dtype), offering(backend.model_kernels(dtype), "decoder")

    def packer(out_features, in_features):
        offer = backend.quant_kernels(scheme, in_features, out_features, dtype)
        return offer and offer.packed_linear

    if 96 % grid_of(scheme).block_size or not (variants and packer(96, 96)):
        pytest.skip("no decoder for these layers, so the model's own code runs")
    for variant in variants:
        trial = model_trial.ModelTrial(dtype, backend.device, packing=(grid_of(scheme), packer))
        if (fault := trial.fault(variant, "decoder")) == UNCHECKED:
            pytest.skip("the decoder declines these layers, so the model's own code runs")
        if fault:
            pytest.fail(f"{variant.name}: {fault}")
