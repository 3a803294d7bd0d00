"""A program that uses only what release 0.1.0 made public. It runs in this folder, and prints its findings."""

import json

import torch

import hwqat
from hwqat import plugin

settings = {"model": "input", "dtype": "fp32", "output_dir": "made", "quant": {"scheme": "w8a8"}}
data = ["data.train=text.txt", "data.max_seq_len=16", "data.max_eval_tokens=32", "train.steps=2"]
report = hwqat.run("qat", "pinned", settings, overrides=data, overwrite=True)
try:
    hwqat.run("qat", "pinned", settings, overrides=data)
except hwqat.UserError as error:
    refusal = str(error)

scheme = plugin.Scheme(name="mine", weight_bits=4, group_size=2, activations="symmetric")
weight = plugin.QuantizedWeight(torch.tensor([[1, -8, 7, 0]], dtype=torch.int8), torch.tensor([[0.5, -2.0]]))
x = torch.tensor([[1.0, -127.5, 3.0, 0.0]])
findings = {
    "backend": report.backend,
    "scheme": report.plan.decisions["scheme"],
    "steps": report.speed.steps,
    "bytes": report.quality.result.bytes,
    "refused": "already holds a finished run" in refusal,
    "weight": weight.to(torch.device("cpu")).rows(torch.tensor([0])).dequantize(torch.float32).tolist(),
    "codes": plugin.quantize_activations(x, scheme).codes.tolist(),
    "rounded": plugin.fake_quantize_activations(x, scheme, torch.float32).tolist(),
    "ratios": plugin.split_scales(weight, scheme)[1].tolist(),
    "described": [str(scheme), scheme.is_fp4],
}
print(json.dumps(findings))
