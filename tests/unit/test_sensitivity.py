"""The backward pass a block at a time, against autograd on the whole model."""

from dataclasses import replace
from math import nan

import pytest
import torch

from hwqat.calibration import backward_pass, fisher, measuring_sensitivity
from hwqat.calibration.block_sequence import BlockSequence
from hwqat.calibration.measuring_sensitivity import measure_sensitivity
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float, on_cpu

pytestmark = pytest.mark.arithmetic
FAMILIES = {"llama": {}, "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0}, "gpt2": {}}


def test_the_draws_have_the_fisher_matrix_as_their_covariance():
    logits, noise = torch.tensor([2.0, 0.5, 0.0, -1.0, 1.0]), torch.Generator().manual_seed(0)
    drawn = torch.cat([fisher.fisher_draw(logits.expand(2, 5), noise) for _ in range(4000)])
    p = logits.softmax(0)
    torch.testing.assert_close(drawn.T @ drawn / len(drawn), p.diag() - p.outer(p), atol=0.01, rtol=0)


def test_a_small_sample_of_the_vocabulary_gives_each_token_its_sensitivity():
    random = torch.Generator().manual_seed(0)
    logits = 1.5 * torch.randn(32, 20_000, generator=random) - torch.arange(1, 20_001).log()
    head = torch.randn(20_000, 16, generator=random) * torch.linspace(1, 3, 20_000)[:, None]

    def spread(logits, head):
        return logits.softmax(-1) @ head.square().sum(1) - (logits.softmax(-1) @ head).square().sum(1)

    words, chances = fisher.sample_vocabulary(logits, random)
    assert len(words) < 2500
    found = spread(logits[:, words] - chances.log(), head[words])
    torch.testing.assert_close(found, spread(logits, head), rtol=0.15, atol=0)
    logits[3, 5] = nan
    assert 5 in fisher.sample_vocabulary(logits, random)[0]


def test_a_graph_is_counted_without_its_weights_and_gives_the_same_gradient():
    layers = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3))
    layers.requires_grad_(False)
    x = torch.randn(5, 6, requires_grad=True)
    (expected,) = torch.autograd.grad(layers(x).sum(), x)
    with backward_pass._counting_saved(layers, sizes := {}):
        total = layers(x).sum()
    assert list(sizes.values()) == [4 * 5 * 4]  # the output of the tanh
    assert torch.autograd.grad(total, x)[0].equal(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sums_are_those_of_the_whole_models_gradients(tmp_path, monkeypatch, family):
    monkeypatch.setattr(backward_pass, "fisher_draw", lambda logits, _: logits.softmax(-1) - 0.002)
    monkeypatch.setattr(fisher, "SURELY_SAMPLED", 1e-9)
    monkeypatch.setattr(measuring_sensitivity, "TOKENS_A_ROUND", 40)
    source = ModelSource(make_model(tmp_path, family, tie_word_embeddings=False, **FAMILIES[family]))
    ids = torch.randint(2, 320, (6, 10), generator=torch.Generator().manual_seed(0))
    model, batches = load_float(source.name), [{"input_ids": some} for some in ids.split(2)]
    with torch.no_grad():
        blocks = BlockSequence.of(LanguageModel(model, source, on_cpu()), batches)
        found = measure_sensitivity(blocks, batches)
        for room, passes in (10**9, 1), (1, 2):
            context, ran = replace(on_cpu(), memory=replace(on_cpu().memory, graph_bytes=room)), []
            blocks = BlockSequence.of(LanguageModel(model, source, context), batches)
            with blocks.blocks[blocks.names[-1]].mlp.register_forward_hook(lambda *_, to=ran: to.append(1)):
                kept = measure_sensitivity(blocks, batches)
            torch.testing.assert_close(kept.flat(), found.flat(), rtol=0, atol=0)
            assert len(ran) == passes * len(batches)

    structure, seen = source.structure, {}
    for name in *structure.linear, structure.head:
        model.get_submodule(name).register_forward_hook(lambda _, *both, key=name: seen.update({key: both}))
    logits = model(ids).logits
    logits.backward(logits.detach().softmax(-1) - 0.002, retain_graph=True)
    outputs = [output for _, output in seen.values()]
    grads = torch.autograd.grad(logits, outputs, logits.detach().softmax(-1) - 0.002)
    squares = {name: grad.flatten(0, 1).square() for name, grad in zip(seen, grads, strict=True)}
    close = {"rtol": 1e-3, "atol": 1e-6}
    for name in structure.linear:
        torch.testing.assert_close(found.tokens[f"{name}.weight"], squares[name].sum(1), **close)
        torch.testing.assert_close(found.outputs[f"{name}.weight"], squares[name].sum(0), **close)
    by_name = dict(zip(seen, grads, strict=True))
    for key, grams in found.attention_heads.items():
        own = by_name[key.removesuffix(".weight")].flatten(0, 1)
        whole, size = own.T @ (own / own.norm(dim=1, keepdim=True).clamp(min=1e-30)), grams.shape[1]
        torch.testing.assert_close(grams[-1], whole[-size:, -size:], rtol=1e-3, atol=1e-5)
    hidden = seen[structure.head][0][0].detach().flatten(0, 1)
    expected = hidden.T @ (hidden * squares[structure.head].sum(1, keepdim=True))
    torch.testing.assert_close(found.grams[f"{structure.head}.weight"], expected, rtol=1e-3, atol=1e-4)
    once, key = ids.flatten().bincount(minlength=320) == 1, f"{structure.embedding}.weight"
    by_row = model.get_parameter(key).grad.square().sum(1)
    torch.testing.assert_close(found.outputs[key][once], by_row[once], **close)


def test_a_token_that_was_never_trained_does_not_drown_the_others(tmp_path):
    source = ModelSource(make_model(tmp_path, num_hidden_layers=6, tie_word_embeddings=False))
    ids = torch.randint(2, 300, (16, 16), generator=torch.Generator().manual_seed(0))
    ids[0, 0] = 310
    model, totals = load_float(source.name), []
    for factor in 1, 1e-20:
        with torch.no_grad():
            model.get_input_embeddings().weight[310] *= factor
            blocks = BlockSequence.of(LanguageModel(model, source, on_cpu()), [{"input_ids": ids}])
            found = measure_sensitivity(blocks, [{"input_ids": ids}])
        totals.append({key: float(sums.sum()) for key, sums in found.outputs.items()})
    assert totals[1] == pytest.approx(totals[0], rel=0.3)


@torch.no_grad()
def test_a_wide_models_batch_is_split_without_reordering_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(backward_pass, "fisher_draw", lambda logits, _: logits.softmax(-1) - 0.002)
    monkeypatch.setattr(fisher, "SURELY_SAMPLED", 1e-9)
    source, sizes = ModelSource(make_model(tmp_path, hidden_size=512, num_hidden_layers=1)), []
    batches = [{"input_ids": torch.randint(2, 320, (10, 32), generator=torch.Generator().manual_seed(0))}]
    blocks = BlockSequence.of(LanguageModel(load_float(source.name), source, on_cpu()), batches)
    blocks.blocks[blocks.names[0]].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    split = measure_sensitivity(blocks, batches)
    assert set(sizes) == {8, 2}
    monkeypatch.setattr(measuring_sensitivity, "tokens_in_a_graph", lambda *_: 320)
    torch.testing.assert_close(
        split.tokens, measure_sensitivity(blocks, batches).tokens, rtol=1e-3, atol=1e-6
    )
