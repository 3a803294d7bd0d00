"""A model with the backend's kernels in it, against the same model without."""

import copy

import pytest
import torch
from torch import nn

from hwqat.layers.fused import FusedMlp, FusedNorm, use_kernels
from hwqat.testing import make_model
from shortcuts import load_float, on_cpu

pytestmark = pytest.mark.arithmetic

IDS = torch.randint(2, 320, (2, 20), generator=torch.Generator().manual_seed(0))
# The family, its settings, and which parts must get a kernel.
FAMILIES = {
    "llama": ({}, "Norm MLP rotary"),
    "qwen3": ({"head_dim": 32}, "Norm MLP rotary"),
    "mistral": ({"sliding_window": 4}, "Norm MLP rotary"),
    "granite": ({"attention_multiplier": 0.7}, "Norm MLP rotary"),
    "gemma": ({"head_dim": 16}, "rotary"),  # its norms add 1 to their weight, and its gate is a GELU
    "cohere": ({}, "MLP"),  # its norms subtract the mean, and it turns neighbours
    "phi3": ({"partial_rotary_factor": 0.5}, "Norm rotary"),
    "gpt2": ({"attn_pdrop": 0.3}, ""),
}


def with_kernels(model, dtype="fp32"):
    fast = copy.deepcopy(model)
    use_kernels(fast, on_cpu(dtype))
    return fast


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_stay_the_same(family, tmp_path):
    settings, parts = FAMILIES[family]
    plain = load_float(make_model(tmp_path, family, **settings)).train()
    torch.manual_seed(0)
    for parameter in plain.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    fast, results = with_kernels(plain), []
    kinds = {FusedNorm: "Norm", FusedMlp: "MLP"}
    found = {kinds[type(module)] for module in fast.modules() if type(module) in kinds}
    found |= {
        "rotary" for module in fast.modules() if "apply_rotary_pos_emb" in getattr(module, "kernel_names", ())
    }
    assert found == set(parts.split())
    for model in plain, fast:
        torch.manual_seed(0)
        loss = model(IDS, labels=IDS, use_cache=False).loss
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_padded_and_packed_rows_keep_their_masks(assets):
    plain = load_float(assets.model).eval()
    padded = {"attention_mask": (torch.arange(20) >= torch.tensor([[0], [7]])).long()}
    for given in padded, {"position_ids": torch.arange(20).remainder(8).expand(2, -1)}:
        logits = [
            model(IDS, use_cache=False, **given).logits[:, 7:] for model in (plain, with_kernels(plain))
        ]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "quirk",
    [lambda gate: gate.clamp(max=7), lambda gate: gate * 1.01, lambda gate: nn.functional.dropout(gate, 0.5)],
    ids=["clamp", "scale", "dropout"],
)
def test_an_mlp_that_only_looks_like_llamas_keeps_its_code(assets, quirk):
    model = load_float(assets.model)

    class Lookalike(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(quirk(self.gate_proj(x))) * self.up_proj(x))

    model.model.layers[0].mlp.__class__ = Lookalike
    assert [type(block.mlp) for block in with_kernels(model).model.layers] == [Lookalike, FusedMlp]


def test_other_models_of_the_process_keep_transformers_bits(assets):
    plain = load_float(assets.model).eval()
    before = plain(IDS).logits
    assert not torch.equal(with_kernels(plain)(IDS).logits, before)
    assert torch.equal(plain(IDS).logits, before)
