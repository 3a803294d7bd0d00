"""Chunked losses and their gradients, against transformers and plain autograd."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.losses.token_losses import token_log_probs, token_loss
from hwqat.losses.top_k import TopK
from hwqat.models import prediction
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import load_float, on_cpu

pytestmark = pytest.mark.arithmetic

IDS = torch.randint(2, 320, (2, 20), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(20) < torch.tensor([[3], [9]]), -100)
BATCH = Batch.of(list(map(Sample.of, IDS.tolist(), LABELS.tolist())), torch.device("cpu"))
FAMILIES = {
    "llama": {},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "phi": {"tie_word_embeddings": False},  # whose head has a bias
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(prediction, "LOGITS_AT_ONCE", 1)
    monkeypatch.setattr(prediction, "MIN_TOKENS_AT_ONCE", 5)
    monkeypatch.setattr("hwqat.losses.token_losses.ROWS_AT_ONCE", 100)


def load(folder):
    return LanguageModel(load_float(folder).eval(), ModelSource(folder), on_cpu("fp32"))


@pytest.fixture(params=FAMILIES)
def model(request, tmp_path):
    return load(make_model(tmp_path, request.param, **FAMILIES[request.param]))


def logits(model):
    return model.module(IDS).logits[:, :-1][LABELS[:, 1:] >= 0]


def assert_same(ours, theirs, model):
    parameters = list(model.module.parameters())
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters))


def test_the_label_loss_is_transformers(model):
    ours = token_loss(model.predict(BATCH), BATCH.targets)[0] / len(BATCH.targets)
    assert_same(ours, model.module(IDS, labels=LABELS).loss, model)


def test_log_probs_take_any_weights(model):
    weights = torch.linspace(-0.1, 0.05, len(BATCH.targets))
    theirs = -functional.cross_entropy(logits(model), BATCH.targets, reduction="none")
    assert_same(token_log_probs(model.predict(BATCH), BATCH.targets) @ weights, theirs @ weights, model)


def test_the_mix_with_a_teacher_of_other_sizes_follows_its_formula(assets):
    model, teacher = load(assets.model), load(assets.teacher)
    with torch.no_grad():
        taught, log_p = teacher.predict(BATCH), logits(teacher)[:, :320].log_softmax(-1)
    log_q = logits(model).log_softmax(-1)
    kl = functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    ours = token_loss(model.predict(BATCH), BATCH.targets, taught, 0.3)[0] / len(BATCH.targets)
    assert_same(ours, 0.7 * functional.nll_loss(log_q, BATCH.targets) + 0.3 * kl, model)


def test_no_more_than_a_chunk_of_logits_is_ever_made(assets):
    model, rows = load(assets.model), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.shape[-1:] == (320,) and not op.is_view:
                rows.append(out.numel() // 320)
            return out

    with Watch():
        token_loss(model.predict(BATCH), BATCH.targets, model.predict(BATCH), 1.0)[0].backward()
    assert max(rows) == 10  # a chunk is twice as long where a kernel works on it in place


def test_a_packed_sample_is_predicted_as_it_is_alone(model):
    first, second = Sample.of(IDS[0].tolist()), Sample.of(IDS[1, :7].tolist())
    packed, alone = (Batch.of([row], torch.device("cpu")) for row in (Sample.join([first, second]), second))
    assert packed.targets.tolist() == [*IDS[0, 1:], *IDS[1, 1:7]]
    torch.testing.assert_close(model.predict(packed).hidden[19:], model.predict(alone).hidden)


def test_a_tied_table_gets_transformers_gradient_with_repeated_and_padding_ids(assets):
    model, ids = (
        load(assets.model),
        torch.tensor([[5, 1, 5, 7, 1, 9]]),
    )  # 1 pads, and so learns only as an output
    batch = Batch.of([Sample.of(ids[0].tolist())], torch.device("cpu"))
    ours = token_loss(model.predict(batch), batch.targets)[0] / len(batch.targets)
    assert_same(ours, model.module(ids, labels=ids).loss, model)


@pytest.mark.parametrize("count", [1, 7])
def test_the_kl_from_the_likeliest_tokens_takes_the_others_as_one(assets, count):
    student = load(assets.model).predict(BATCH)
    hidden = student.hidden.detach().requires_grad_()
    taught = torch.randn(len(hidden), 320, generator=torch.Generator().manual_seed(0)) * 3
    likeliest = TopK.of(taught, count)

    def buckets(logits):
        top = logits.softmax(-1).gather(1, likeliest.tokens)
        return torch.cat([top, 1 - top.sum(1, keepdim=True)], 1)

    expected = functional.kl_div(buckets(hidden @ student.weight.T).log(), buckets(taught), reduction="sum")
    found = token_loss(replace(student, hidden=hidden), BATCH.targets, likeliest, 1.0)[0]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    gradients = (torch.autograd.grad(loss, hidden)[0] for loss in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
