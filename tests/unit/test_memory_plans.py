"""Plans for a model of 150M parameters, on a CPU that stands in for other kinds of memory."""

import re
from math import inf

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, MixtralConfig

import hwqat
from hwqat import host
from hwqat.backend.discovery import select
from hwqat.backend.facade import Backend
from hwqat.backend.hook_results import MemoryStats
from hwqat.calibration.fisher import fisher_draw
from hwqat.config.schema import Lora
from hwqat.kernels.device import DeviceContext
from hwqat.pipeline.model_setup import ModelSetup
from hwqat.plan_log import PlanLog
from hwqat.planning.stage_memory import held_bytes
from hwqat.sources.source import ModelSource
from hwqat.targets.saving import read_weights
from hwqat.testing import make_model

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2, "vocab_size": 4096}
WEIGHTS = 4 * 151e6


@pytest.fixture
def plan(tmp_path, monkeypatch):
    LlamaConfig(**SIZES).save_pretrained(tmp_path)

    def plan(*overrides, device, host_has=None, limit=inf, dry_run=True):
        monkeypatch.setattr(Backend, "memory_stats", lambda _: MemoryStats(total=int(device)))
        monkeypatch.setattr(Backend, "shares_host_memory", host_has is None)
        monkeypatch.setattr(host, "memory_bytes", lambda: host_has or device)
        monkeypatch.setattr(host, "memory_limit", lambda: limit)
        config = {"model": tmp_path, "output_dir": tmp_path.parent / "out", "quant.kernels": "reference"}
        config |= {"data.train": "self", "data.max_seq_len": 32, "dtype": "fp32"}
        return hwqat.run("full", "cpu", config, overrides=overrides, dry_run=dry_run).plan

    return plan


def gigabytes(line):
    return float(re.match(r"about ([\d.]+)", line)[1])


def test_what_is_offloaded_counts_on_the_host_and_is_taken_only_if_it_fits_there(plan):
    roomy = plan(device=1.3e9, host_has=64e9)
    assert "on the host" in roomy.decisions["optimizer"]
    assert 3 * WEIGHTS < 1e9 * gigabytes(roomy.decisions["host memory"]) < 4 * WEIGHTS
    tight = plan(device=1.3e9, host_has=1e9)
    assert "on the host" not in tight.decisions["optimizer"]
    assert any(re.search("Offloading would take .* the host has 1.0 GB", note) for note in tight.notes)


def test_offloading_that_the_user_asks_for_is_refused_if_the_host_cannot_hold_it(plan):
    with pytest.raises(hwqat.UserError, match=r"2\.\d GB on the host, and the host has 1.0 GB"):
        plan("optimizer.cpu_offload=true", device=80e9, host_has=1e9, dry_run=False)


def test_offloading_saves_nothing_where_the_memory_is_shared(plan):
    plain, offloaded = plan(device=64e9), plan("optimizer.cpu_offload=true", device=64e9)
    assert plain.decisions["memory"] == offloaded.decisions["memory"]
    assert "host memory" not in plain.decisions


def test_a_containers_limit_leaves_no_room_for_doubt(plan):
    size = 0.9e9 * gigabytes(plan(device=1e9).decisions["memory"])
    with pytest.raises(hwqat.UserError, match="no weights"):  # which is refused after the memory has passed
        plan(device=size, dry_run=False)
    with pytest.raises(hwqat.UserError, match="the container allows"):
        plan(device=size, limit=int(size), dry_run=False)


@pytest.fixture(scope="module")
def context():
    return DeviceContext.open(select("cpu"), PlanLog(), "fp32", native=False)


def test_experts_that_are_stacked_on_loading_are_held(tmp_path, context):
    MixtralConfig(**SIZES, num_local_experts=1000, dtype="bfloat16").save_pretrained(tmp_path)
    setup = ModelSetup(ModelSource(str(tmp_path)), context, torch.float32)
    assert held_bytes(setup) == 2 * 2 * 1000 * 3 * 2048 * 8192


def test_a_packed_base_is_never_held_in_fp32_and_lets_go_of_its_file(tmp_path, context):
    source = ModelSource(make_model(tmp_path, dtype=torch.bfloat16))
    weights, lora = read_weights(source), Lora(quantize_base=True)
    at_once = []

    def assemble(*arguments, **options):
        model = type(weights).assemble(weights, *arguments, **options)
        at_once.extend(one.dtype for block in model.model.layers for one in block.parameters())
        return model

    vars(weights)["assemble"] = assemble
    model = ModelSetup(source, context, torch.float32, lora=lora).build(weights).module
    assert set(at_once) == {torch.bfloat16}
    assert model.model.layers[0].input_layernorm.weight.dtype == torch.float32
    mapped = {weights.load(key).untyped_storage().data_ptr() for key in source.structure.keys}
    assert not mapped & {one.untyped_storage().data_ptr() for one in model.parameters()}


def test_drawing_from_the_logits_gives_no_operator_more_than_the_logits():
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.values = max([self.values, *(x.numel() for x in args if isinstance(x, torch.Tensor))])
            return operator(*args, **kwargs or {})

    logits = torch.zeros(8, 1000)
    with Largest() as largest:
        fisher_draw(logits, torch.Generator())
    assert largest.values == logits.numel()


def test_a_resumed_run_keeps_the_method_that_its_memory_once_asked_for(run):
    first = run("distill", "train.steps=1", "train.teacher_top_k=8")
    again = run("distill", "train.steps=2", f"output_dir={first.folder}", resume=True, dry_run=True)
    assert "8 likeliest tokens" in again.report.plan.decisions["objective"]
