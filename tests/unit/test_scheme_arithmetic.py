"""The low-bit, block and float schemes, against gguf, torchao and compressed-tensors."""

import gguf
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor, MappingType, PerRow

from hwqat.grids.floats import NVFP4_GLOBAL_SCALE
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.plugin import fake_quantize_activations
from hwqat.targets.compressed_tensors.layout import LAYOUTS, layer_tensors, read_tensors
from shortcuts import fake_quantize_weight, quantize_weight


@st.composite
def weights(draw, sizes=(1e-3, 0.02, 1, 8), ties=True):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    x = torch.randn(6, 64, generator=generator)
    if ties and draw(st.booleans()):
        return (x * 8).round().clamp(-16, 16) / 16
    return (
        (x * draw(st.sampled_from(sizes))).to(draw(st.sampled_from([torch.float32, torch.bfloat16]))).float()
    )


def rounded(weight, name):
    return fake_quantize_weight(weight, make_scheme(name), torch.float32)


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
@given(weights(sizes=(0, 1e-7, 1e-3, 1, 1e3)))
def test_block_schemes_equal_the_gguf_packages(name, weight):
    kind = gguf.GGMLQuantizationType[name.upper()]
    theirs = gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)
    assert torch.equal(rounded(weight, name), torch.from_numpy(theirs))


@pytest.mark.parametrize("symmetric", [True, False])
@given(weights(), st.sampled_from([2, 3, 4, 8]))
def test_integer_schemes_equal_torchaos(symmetric, weight, bits):
    scheme = make_scheme(f"w{bits}a16" + ("" if symmetric else "-asym"), 32)
    mapping = MappingType.SYMMETRIC if symmetric else MappingType.ASYMMETRIC
    theirs = IntxUnpackedToInt8Tensor.from_hp(
        weight, (1, 32), getattr(torch, f"int{bits}"), mapping_type=mapping
    )
    assert torch.equal(quantize_weight(weight, scheme).codes, theirs.qdata)
    assert torch.equal(fake_quantize_weight(weight, scheme, torch.float32), theirs.dequantize())


@given(weights())
def test_mxfp4_equals_torchaos(weight):
    theirs = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    assert torch.equal(rounded(weight, "mxfp4"), theirs.dequantize(torch.float32))


@given(weights(sizes=(0.02, 1, 8)))  # torchao leaves the subnormal scales unused
def test_nvfp4_equals_torchaos(weight):
    theirs = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=torch.tensor(1 / NVFP4_GLOBAL_SCALE))
    assert torch.equal(rounded(weight, "nvfp4"), theirs.dequantize(torch.float32))


@given(weights())
def test_fp8_weights_and_activations_equal_torchaos_and_compressed_tensors(x):
    args = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    scale, zero = calculate_qparams(x.amin(-1, keepdim=True), x.amax(-1, keepdim=True), args)
    theirs = Float8Tensor.from_hp(x, granularity=PerRow()).dequantize()
    assert torch.equal(rounded(x, "fp8"), theirs)
    assert torch.equal(rounded(x, "fp8"), fake_quantize(x, scale, zero, args))
    assert torch.equal(fake_quantize_activations(x, make_scheme("fp8"), torch.float32), theirs)


@pytest.mark.parametrize("name", [*LAYOUTS, "w2a16-asym", "w3a16-asym", "w4a8-asym", "w8a8-asym"])
@given(weights(sizes=(0, 1e-9, 1e-3, 1, 1e3)))
def test_packing_loses_nothing(name, weight):
    scheme = make_scheme(name)
    quantized = quantize_weight(weight.repeat(1, 2), scheme)
    assert quantized.dequantize(torch.float32).isfinite().all()
    stored = {f"layer.{part}": tensor for part, tensor in layer_tensors(quantized, scheme).items()}
    assert read_tensors(stored, "layer", scheme).equals(quantized)
    grid = grid_of(scheme)
    for codes in quantized.codes, quantized.codes[:, :61]:
        packed = grid.pack(codes)
        assert torch.equal(grid.unpack(packed, codes.shape[1]), codes)
        assert packed.nbytes == len(codes) * -(-codes.shape[1] // (8 // scheme.weight_bits))


def test_the_table_of_fp8_has_the_values_of_its_dtype():
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert list(GRIDS["fp8"].values) == every[every.isfinite()].unique().tolist()
