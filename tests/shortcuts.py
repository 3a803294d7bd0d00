"""Short ways to what many tests need: the host's context, a loaded model, and the reference arithmetic."""

import torch

from hwqat.backend.discovery import select
from hwqat.grids.schemes import grid_of
from hwqat.grids.tensors import QuantParams
from hwqat.inference.model import inference_model
from hwqat.kernels.device import DeviceContext
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights


def on_cpu(dtype="fp32", native=True, log=None):
    return DeviceContext.open(select("cpu"), log or PlanLog(), dtype, native)


def load_float(folder):
    source = ModelSource(str(folder))
    return source.float_model(read_weights(source), torch.float32, writable=True)


def load_for_inference(folder, dtype="fp32", native=True):
    source = ModelSource(str(folder))
    return inference_model(source, read_weights(source), on_cpu(dtype, native))


def quantize_weight(weight, scheme):
    return grid_of(scheme).encode(weight)


def fake_quantize_weight(weight, scheme, dtype):
    return grid_of(scheme).encode(weight).dequantize(dtype)


def quantize_on_grid(weight, steps, scales, scheme):
    return grid_of(scheme).encode(weight, QuantParams(steps, scales))
