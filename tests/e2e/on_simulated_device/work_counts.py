"""The simulated device's count of work, and what the kernels cost by it. test_simulation.py runs these."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hwqat.backend import discovery
from hwqat.calibration.block import BlockInputs, calibrate_block
from hwqat.calibration.block_sequence import Call
from hwqat.calibration.calibration_set import tokens_at_once
from hwqat.calibration.error_weights import ErrorWeights
from hwqat.calibration.passes import Passes
from hwqat.calibration.smoothing import smoothing_factors
from hwqat.grids.layout import WeightLayout
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels.activation_quantizers import Int8Blocks
from hwqat.kernels.device import DeviceContext
from hwqat.kernels.layer_trial import LayerTrial
from hwqat.kernels.solver import Solver
from hwqat.layers.code_cache import keeping_codes
from hwqat.layers.packed import PackedLinear
from hwqat.layers.qat_linear import QatLinear
from hwqat.layers.weight_quantizer import set_quantization
from hwqat.models.assignment import Assignment
from hwqat.models.prepare import QuantPlan, prepare_model
from hwqat.models.structure import ModelStructure
from hwqat.plan_log import PlanLog
from hwqat_simulated import counting


@pytest.fixture(scope="module")
def backend():
    return discovery.select("cuda")


def test_operators_are_launches_but_views_and_allocations_are_not(backend):
    x = torch.ones(4, 6, device=backend.device)
    with counting() as work:
        y = torch.empty_like(x).copy_(x).T[1:].unsqueeze(0).detach()
        (y * 2).sum()
        x[x.new_zeros(2, dtype=torch.long)]
    x.neg()
    assert work.launches == {"copy_": 1, "mul": 1, "sum": 1, "zero_": 1, "index": 1}
    assert not work.waits + work.uploads


@pytest.mark.parametrize(
    "read",
    [
        *(torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, torch.unique),
        *(lambda x: x[0].item(), lambda x: bool(x[0]), lambda x: x[x > 0], lambda x: x.equal(x)),
    ],
)
def test_whatever_the_host_reads_is_a_wait(backend, read):
    with counting() as work:
        read(torch.tensor([1.0, 0, 2], device=backend.device))
    assert (work.waits.total(), work.uploads.total()) == (1, 1)


def test_large_launches_can_be_counted_without_being_run(backend):
    with counting(skip_above=100) as work:
        huge = torch.empty(2**15, 2**15, device=backend.device)
        product = (huge @ huge.T).add_(1)
        small = product[:2, :2] + 3
    assert (product.shape, small.tolist()) == (huge.shape, [[3, 3], [3, 3]])
    assert work.launches == {"mm": 1, "add_": 1, "add": 1}


@pytest.mark.parametrize("name", ["q4_k", "iq4_xs"])
def test_each_solver_kernel_is_one_launch_and_a_table_goes_up_once(backend, name):
    kernels, levels = backend.solver_kernels(), GRIDS[name].levels
    shapes = (2048, 14336), (14336, 14336), (4096, 448, 32), (17, 4096, 448), (128, 128, 768), (128, 128, 128)
    x, sums, groups, scales, columns, feed = (torch.empty(shape, device=backend.device) for shape in shapes)
    with counting(skip_above=2**12) as work:
        for _ in range(2):
            kernels.add_products(sums, None, x, x[0, :2048])
            kernels.residual_sums(groups, groups[:1], scales, scales, levels, True)
            kernels.round_columns(columns, columns, feed, columns, None, levels)
    assert list(work.launches.values()) == [2, 2, 2]
    assert not work.waits
    assert work.uploads.total() <= (name == "iq4_xs")


def layer_kernels(backend, name, native=True):
    scheme, context = (
        make_scheme(name, None, torch.bfloat16),
        DeviceContext.open(backend, PlanLog(), "bf16", native),
    )
    inputs = Int8Blocks(grid_of(scheme).block_size) if scheme.scales == "ggml" else None
    return context.kernels.for_layer(scheme, WeightLayout(torch.Size([8, 256])), activations=inputs)


def training_step(backend, kernels):
    """Return the work of a layer's forward and backward pass with learnt scales, and their results."""
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(256, 8, bias=False), torch.randn(4, 256).bfloat16().to(backend.device)
    params, grad = kernels.grid.params_by_range(linear.weight), x[:, :8].clone()
    layer = QatLinear(linear.to(backend.device), kernels)
    layer.add_params("weight", backend.device)
    layer.set_params("weight", params.to(backend.device))
    layer.learn_scales()
    layer.scales.data += 1e-3 * torch.randn(layer.scales.shape).to(backend.device)
    with counting() as work, keeping_codes([layer]):
        (y := layer(x.requires_grad_())).backward(grad)
    return work, [one.cpu() for one in (y, x.grad, layer.weight.grad, layer.scales.grad)]


@pytest.mark.parametrize(("name", "launches"), [("q4_k", 20), ("q6_k", 19), ("iq4_nl", 26), ("mlx4", 30)])
def test_a_training_step_takes_few_launches_and_gives_the_references_results(backend, name, launches):
    work, found = training_step(backend, layer_kernels(backend, name))
    _, expected = training_step(backend, layer_kernels(backend, name, native=False))
    assert work.launches.total() <= launches
    assert not work.waits + work.uploads
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["q4_k", "iq4_nl", "mlx4"])
def test_a_packed_layer_takes_one_launch_beside_any_that_rounds_its_input(backend, name):
    kernels, x = layer_kernels(backend, name), torch.ones(1, 256).bfloat16().to(backend.device)
    layer = PackedLinear(kernels.grid.encode(torch.ones(8, 256)).to(backend.device), None, kernels, False)
    with counting() as work:
        layer(x)
    assert list(work.launches.elements()) == ["round_blocks"] * bool(kernels.activations) + [
        "multiply_packed"
    ]
    assert not work.waits + work.uploads


LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
QWEN_30B |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("family", "sizes", "name", "launches", "waits"),
    [
        ("llama", LLAMA_8B, "q4_k", 5000, 35),
        ("qwen3_moe", QWEN_30B, "w4a16", 20_000, 75),
    ],
)
def test_calibrating_a_large_block_takes_few_launches_and_waits(
    backend, monkeypatch, family, sizes, name, launches, waits
):
    """On 16,384 tokens. Large tensors hold no values, so what values would decide is given."""

    def smoothing(inputs, *rest):
        smoothing_factors(inputs, *rest)
        return torch.full(inputs.stored[0].shape[1:], 2.0, device=backend.device)

    def stream_writers(passes, *rest, find=Passes.stream_writers):
        return find(passes, *rest) or list(passes._ends)

    monkeypatch.setattr("hwqat.calibration.block.smoothing_factors", smoothing)
    monkeypatch.setattr(LayerTrial, "_try_packed_linear", lambda *_: None)  # it is slow, and unused here
    monkeypatch.setattr(Passes, "stream_writers", stream_writers)
    config = AutoConfig.for_model(family, num_hidden_layers=1, vocab_size=8, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    context, scheme = DeviceContext.open(backend, PlanLog(), "bf16"), make_scheme(name, None, torch.bfloat16)
    structure = ModelStructure.of(model)
    keys = [*(f"{layer}.weight" for layer in structure.linear), *structure.experts]
    plan = QuantPlan(Assignment.of(structure, scheme, dict.fromkeys(keys, scheme), "transformers"), 16_384)
    block = model.model.layers[0].to_empty(device=backend.device)
    assert context.solver != Solver()  # the self-check needs values, so it comes before the counting

    def call(rows, length):
        angles = torch.empty(2, 1, length, config.head_dim, device=backend.device)
        return Call(torch.empty(0), (), {"position_embeddings": tuple(angles)})

    rows = tokens_at_once(backend.device) // 256
    calls = [call(1, 8), *[call(rows, 256)] * (64 // rows)]
    hidden = context.memory.activations(
        [torch.empty(rows, 256, config.hidden_size, device=backend.device)] * (64 // rows)
    )
    prepare_model(block, plan, context.kernels, prefix="model.layers.0.")
    set_quantization(block, False)
    for router in structure.routers:  # each expert gets its share of the tokens
        chosen = torch.arange(rows * 256 * 8).view(-1, 8).remainder(128).to(backend.device)
        model.get_submodule(router).register_forward_hook(
            lambda _, __, out, all=chosen: (*out[:2], all[: len(out[0])])
        )
    weights = {
        layer: replace(
            ErrorWeights.even(layer.out_features),
            attention_heads=torch.eye(config.head_dim).repeat(layer.out_features // config.head_dim, 1, 1),
        )
        for layer in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj)
    }
    with counting(skip_above=2**15) as work:
        _, experts = calibrate_block(
            block, calls, BlockInputs(hidden, hidden), weights, context, torch.bfloat16
        )
    assert (experts.total, experts.unreached) == (sizes.get("num_experts", 0), 0)
    assert work.launches.total() <= launches
    assert work.waits.total() <= waits
