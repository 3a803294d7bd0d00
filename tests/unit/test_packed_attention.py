"""Long packed rows give what their samples give alone, with no tensor of length x length."""

from itertools import chain

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from hwqat.data.batches import Batch
from hwqat.data.samples import Sample
from hwqat.layers import packed_attention
from hwqat.layers.packed_attention import SampleMask
from hwqat.models import prediction
from hwqat.models.prediction import LanguageModel
from hwqat.sources.source import ModelSource
from shortcuts import on_cpu

CPU = torch.device("cpu")
KINDS = {
    "sdpa": ("llama", {}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "window": ("mistral", {"sliding_window": 4}),
}


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        self.size = max([self.size, *(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor))])
        return out


@pytest.fixture(params=KINDS)
def module(request, assets):
    family, changes = KINDS[request.param]
    sizes = AutoConfig.from_pretrained(assets.model).to_diff_dict()
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes | changes | {"model_type": family}))


def samples(lengths):
    return [Sample.of(torch.randint(2, 320, (length,)).tolist()) for length in lengths]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_values_and_gradients_are_those_of_the_samples_alone(module, assets, monkeypatch, checkpointing):
    for owner in packed_attention, prediction:
        monkeypatch.setattr(owner, "GROUP_TOKENS", 8)
    model = LanguageModel(module.train(), ModelSource(assets.model), on_cpu("fp32"))
    rows = [samples([3, 4, 13, 2, 1, 8]), samples([6, 5])]
    alone = torch.cat(
        [module.model(torch.tensor(one.table[:1])).last_hidden_state[0, :-1] for one in chain(*rows)]
    )
    if checkpointing:
        module.activation_checkpointing_enable({"use_reentrant": False})
    packed = model.predict(Batch.of(list(map(Sample.join, rows)), CPU)).hidden
    torch.testing.assert_close(packed, alone)
    weights, parameters = torch.randn_like(alone), list(module.parameters())
    gradients = (torch.autograd.grad(hidden, parameters, weights) for hidden in (packed, alone))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_largest_tensor_grows_as_the_row_does(module, assets, monkeypatch, dtype):
    for owner in packed_attention, prediction:
        monkeypatch.setattr(owner, "GROUP_TOKENS", 64)
    model, sizes = LanguageModel(module, ModelSource(assets.model), on_cpu(dtype)), []
    for count in 8, 80:
        with Largest() as largest:
            model.predict(Batch.of([Sample.join(samples([16] * count))], CPU)).hidden.sum().backward()
        sizes.append(largest.size)
    assert sizes[1] <= 10 * sizes[0]


def test_any_other_operation_gets_the_mask_itself():
    expected = torch.block_diag(*(torch.ones(size, size).tril() for size in (2, 3, 1)))
    assert torch.equal(torch.where(SampleMask.of([[2, 3]], 6, CPU), 1.0, 0.0)[0, 0], expected)
