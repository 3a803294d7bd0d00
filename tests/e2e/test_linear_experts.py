"""Experts that are modules of linear layers, as in many models with code of their own."""

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from hwqat.calibration import block
from hwqat.output.report import Experts
from hwqat.testing import make_model


class Mixture(nn.Module):
    expert = modeling_llama.LlamaMLP

    def __init__(self, config):
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, 8, bias=False)
        self.experts = nn.ModuleList(self.expert(config) for _ in range(9))  # no token reaches the last

    def forward(self, x):
        chosen, y = self.gate(x).argmax(-1), torch.zeros_like(x)
        for number in chosen.unique().tolist():
            y[chosen == number] = self.experts[number](x[chosen == number])
        return y


@pytest.mark.default_tokens
@pytest.mark.own_stages
def test_each_expert_that_tokens_reach_is_calibrated(run, tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Mixture)
    source = make_model(tmp_path / "source", initializer_range=0.1, num_hidden_layers=1)
    settings = f"model={source}", "quant.scheme=w3a16", "quant.skip=self_attn", "data.max_eval_tokens=480"
    report = run("quantize", *settings).report
    assert report.experts.total == 9
    assert 1 <= report.experts.unreached <= 4
    monkeypatch.setattr(block, "calibrate_routed_layers", lambda *_: Experts())
    assert report.quality.calibrated.kl < 0.85 * run("quantize", *settings).report.quality.calibrated.kl
