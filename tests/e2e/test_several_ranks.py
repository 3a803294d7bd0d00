"""Runs on several gloo ranks, against the same run on one."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import hwqat
from hwqat.recipe import find_recipe
from hwqat.testing import make_model
from hwqat_conformance.processes import Command, complete, free_port, overrides

FEW_TOKENS = "quant.calibration_tokens=256"  # which ranks must be told, as they are out of a fixture's reach


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def column(folder, name):
    return [row[name] for row in rows(folder)]


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def quality(folder):
    return json.loads((folder / "report.json").read_text())["quality"]


def assert_same_run(one, other, tolerance=1e-4):
    for name in "step", "tokens", "loss", "grad_norm":
        assert column(other, name) == pytest.approx(column(one, name), rel=tolerance), name
    assert quality(other)["result"] == pytest.approx(quality(one)["result"], rel=10 * tolerance)


def await_steps(command, folder, count):
    while (
        not (folder / "metrics.jsonl").exists() or (folder / "metrics.jsonl").read_text().count("\n") < count
    ):
        assert command.running, command.outputs
        time.sleep(0.01)


@pytest.fixture
def arguments(assets, tmp_path):
    """A command line for a recipe's example, with `tmp_path / "ranks"` as its output."""

    def arguments(recipe, *more):
        config = find_recipe(recipe).example(assets) | {"output_dir": tmp_path / "ranks"}
        return ["run", recipe, "--device=cpu", *overrides(config), *more]

    return arguments


def test_two_ranks_and_accumulation_equal_one_large_batch(run, arguments, tmp_path):
    # 22 rows of unequal length, 4 a step: the sixth step leaves the second rank without any.
    common = "train.steps=7", "train.clip_grad_norm=1", "train.eval_every=3"
    large = run("full", *common, "train.batch_size=4")
    accumulated = run("full", *common, "train.batch_size=1", "train.grad_accum=4")
    lead, other = complete(arguments("full", *common, "train.batch_size=2"), ranks=2)
    assert large.metrics[5]["tokens"] < 0.7 * large.metrics[4]["tokens"]
    for folder in accumulated.folder, tmp_path / "ranks":
        assert_same_run(large.folder, folder)
        assert rows(folder)[-1]["val_loss"] == pytest.approx(large.metrics[-1]["val_loss"], rel=1e-4)
        torch.testing.assert_close(weights(folder), large.weights, atol=1e-4, rtol=0)
    assert "2 shards" in lead
    assert other == ""


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_first_qat_step_has_one_devices_loss_and_gradients(run, arguments, tmp_path, dtype):
    # One step of SGD at rate 1 leaves each weight's gradient, subtracted, in the checkpoint.
    common = ["quant.scheme=w4a16", "quant.init=rtn", "objective=labels", "train.steps=1", f"dtype={dtype}"]
    common += ["optimizer.name=sgd", "optimizer.lr=1", "train.batch_size=1"]
    one = run("qat", *common, "train.grad_accum=2")
    complete(arguments("qat", *common), ranks=2)
    assert column(tmp_path / "ranks", "loss") == pytest.approx(one.losses, rel=1e-5)
    assert quality(tmp_path / "ranks")["ptq"] == pytest.approx(quality(one.folder)["ptq"], rel=1e-5)
    masters = [stored(folder / "checkpoints/step_1", "model/") for folder in (one.folder, tmp_path / "ranks")]
    torch.testing.assert_close(*masters, atol=1e-6, rtol=0)


def stored(folder, prefix):
    """Through torch's own converter."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, folder.parent / "whole.pt")
    tensors = {
        key: value for key, value in torch.load(folder.parent / "whole.pt").items() if key.startswith(prefix)
    }
    assert tensors
    return tensors


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("lora", "lora.dora=true lora.quantize_base=true lora.rank=1"),  # the second rank has no row of A
        ("dpo", "lora=null train.activation_checkpointing=true"),
        ("full", "optimizer.in_backward=true data.packed=true data.max_seq_len=96"),
        ("qat", "data.train=self data.max_seq_len=8 data.max_eval_tokens=8 quant.scheme=w4a16 train.steps=1"),
        ("qat", "quant.learn=scales train.teacher_top_k=8 quant.scheme=w4a16 quant.embedding=int8"),
    ],
)
def test_options_give_one_devices_result(run, arguments, tmp_path, recipe, settings):
    model = f"model={make_model(tmp_path / 'bf16', dtype=torch.bfloat16)}"
    common = model, *settings.split(), *[FEW_TOKENS] * (recipe == "qat")
    one = run(recipe, *common, "train.batch_size=2")
    complete(arguments(recipe, *common, "train.batch_size=1", "sharding.cpu_offload=true"), ranks=2)
    assert_same_run(one.folder, tmp_path / "ranks", 1e-3)


@pytest.mark.parametrize("recipe", ["qat", "qat-lora"])
def test_calibration_finds_one_devices_grid(run, arguments, tmp_path, recipe):
    common = ["quant.scheme=w4a16", "quant.init=calibrated", FEW_TOKENS, "train.steps=1", "optimizer.lr=0"]
    if recipe == "qat":
        common += ["quant.embedding=int8", "quant.symmetric=false"]
    one = run(recipe, *common, "train.batch_size=2")
    complete(arguments(recipe, *common, "train.batch_size=1"), ranks=2)
    torch.testing.assert_close(weights(tmp_path / "ranks"), one.weights, atol=1e-6, rtol=0)
    assert column(tmp_path / "ranks", "loss") == pytest.approx(one.losses, rel=1e-4)


def test_two_ranks_spend_a_budget_as_one_does(run, arguments, tmp_path):
    common = ["quant.scheme=w4a16", "quant.bits=7", FEW_TOKENS, "train.steps=1", "optimizer.lr=0"]
    one = run("qat", *common, "train.batch_size=2")
    complete(arguments("qat", *common, "train.batch_size=1"), ranks=2)
    assert len({layer.scheme for layer in one.report.layers if layer.error is not None}) > 1
    torch.testing.assert_close(weights(tmp_path / "ranks"), one.weights, atol=1e-6, rtol=0)


def test_replicas_of_shards_started_by_srun(run, arguments, tmp_path):
    one = run("full", "train.batch_size=4", "train.clip_grad_norm=1")
    more = "train.batch_size=1", "train.clip_grad_norm=1", "sharding.replicas=2"
    lead, *_ = complete(arguments("full", *more), ranks=4, srun=True)
    assert "2 replicas of 2 shards" in lead
    assert_same_run(one.folder, tmp_path / "ranks")


@pytest.mark.parametrize(
    ("first", "then", "optimizer"), [(2, 1, "adamw"), (2, 1, "adamw-8bit"), (1, 2, "adamw-8bit")]
)
def test_a_checkpoint_resumes_on_another_number_of_ranks(
    arguments, tmp_path, monkeypatch, first, then, optimizer
):
    monkeypatch.setenv("CXX", "none")  # so that torchao's step is not compiled
    # 132 rows of 64 fill whole blocks of state and 66 do not; 321 rows do not halve.
    model = make_model(tmp_path / "odd", intermediate_size=132, vocab_size=321)
    command = arguments("full", f"model={model}", f"optimizer.name={optimizer}", "train.steps=6")
    command += ["train.save_every=3"]
    folder, unbroken = tmp_path / "ranks", tmp_path / "unbroken"
    complete(command, ranks=first)
    shutil.copytree(folder, unbroken)
    shutil.rmtree(folder / "checkpoints/step_6")
    lead, *_ = complete([*command, "--resume"], ranks=then)
    low_bit = optimizer != "adamw"
    assert "after step 3" in lead
    assert ("quantized again" in lead) == low_bit
    assert_same_run(unbroken, folder, 5e-3 if low_bit else 1e-4)
    start, wanted, found = load_file(f"{model}/model.safetensors"), weights(unbroken), weights(folder)
    for key in wanted:
        assert (found[key] - wanted[key]).norm() < (0.03 if low_bit else 1e-3) * (
            wanted[key] - start[key]
        ).norm()


def test_two_ranks_stop_together_and_resume_to_the_same_bytes(arguments, tmp_path):
    model = make_model(tmp_path / "dropout", attention_dropout=0.2)
    command, folder = arguments("full", f"model={model}", "train.steps=12"), tmp_path / "ranks"
    complete([*command, f"output_dir={tmp_path / 'unbroken'}"], ranks=2)
    with Command(command, ranks=2) as ranks:
        await_steps(ranks, folder, 2)
        os.kill(ranks.processes[1].pid, signal.SIGTERM)
        assert ranks.wait() == [143, 143]
        assert "".join(ranks.outputs).count("Continue with --resume") == 1
    assert len(rows(folder)) < 12
    complete([*command, "--resume"], ranks=2)
    assert column(folder, "loss") == column(tmp_path / "unbroken", "loss")
    torch.testing.assert_close(weights(folder), weights(tmp_path / "unbroken"), atol=0, rtol=0)


def test_a_mistake_is_reported_once(arguments):
    with Command(arguments("full", "data.train=absent.jsonl"), ranks=2) as ranks:
        assert ranks.wait() == [2, 2]
        assert "".join(ranks.outputs).count("There is no data file or folder absent.jsonl") == 1


def test_a_dead_rank_ends_the_others_without_a_launcher(arguments, tmp_path):
    with Command(arguments("full", "train.steps=100000", "train.save_every=2"), ranks=2) as ranks:
        await_steps(ranks, tmp_path / "ranks", 3)
        ranks.processes[1].kill()
        assert ranks.wait() == [1, -signal.SIGKILL]
        assert "Another rank died" in ranks.outputs[0]
        assert "is intact" in ranks.outputs[0]
        assert "Traceback" not in ranks.outputs[0]


def test_the_launcher_names_a_dead_rank_and_two_nodes_finish_the_run(run, arguments, tmp_path):
    settings = "train.steps=30", "train.save_every=2"
    _, *rest = command = arguments("full", *settings, "train.batch_size=1")
    with Command(["run", "--nproc_per_node", "2", *rest]) as launcher:
        await_steps(launcher, tmp_path / "ranks", 3)
        workers = psutil.Process(launcher.processes[0].pid).children()
        next(worker for worker in workers if worker.environ()["RANK"] == "1").kill()
        assert launcher.wait() == [1]
        assert "rank 1 was killed by SIGKILL" in launcher.outputs[0]
        assert "Traceback" not in launcher.outputs[0]
    command += ["--resume", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with Command([*command, "--node-rank=0"]) as first, Command([*command, "--node-rank=1"]) as second:
        assert first.wait() + second.wait() == [0, 0], first.outputs + second.outputs
        assert "after step" in first.outputs[0]
        assert "Plan" not in second.outputs[0]
    assert_same_run(run("full", *settings).folder, tmp_path / "ranks", 1e-3)


@pytest.mark.parametrize(
    ("recipe", "count", "settings", "words"),
    [
        ("full", 3, ["sharding.replicas=2"], "does not divide"),
        ("full", 1, ["sharding.cpu_offload=true"], "needs several ranks"),
        ("full", 2, ["sharding.replicas=2", "dtype=bf16", "train.master_weights=false"], "drift apart"),
        ("quantize", 2, [], "runs on one rank"),
    ],
)
def test_what_cannot_be_sharded_is_refused(run, monkeypatch, recipe, count, settings, words):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(count))
    with pytest.raises(hwqat.UserError, match=words):
        run(recipe, *settings, dry_run=True)


def test_a_batch_script_without_srun_is_one_rank(run, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert "3 steps of 2 rows" in run("full", dry_run=True).report.plan.decisions["training"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3_text", "quant.scheme=q4_0"),
        ("mixtral", "quant.scheme=nvfp4 quant.layers=o_proj=fp8,v_proj=w3a16"),
    ],
)
def test_embeddings_experts_and_float_codes_give_one_devices_result(
    run, arguments, tmp_path, family, settings
):
    model = f"model={make_model(tmp_path / 'source', family, head_dim=16)}"
    common = model, *settings.split(), "quant.init=rtn", "train.steps=1", "optimizer.name=sgd"
    one = run("qat", *common, "train.batch_size=2")
    complete(arguments("qat", *common, "train.batch_size=1"), ranks=2)
    assert_same_run(one.folder, tmp_path / "ranks", 1e-3)


def test_the_scales_of_activations_are_calibrated_sharded_and_saved(run, assets, tmp_path):
    config = assets.training(assets.text) | {"quant.scheme": "nvfp4-w4a4", "quant.kv_cache": "fp8"}
    config |= {"quant.calibration_tokens": 256, "objective": "labels", "train.steps": 1}
    alone = run("qat", *overrides(config)).weights
    config |= {"train.batch_size": 1, "output_dir": tmp_path / "two"}
    complete(["run", "qat", "--device", "cpu", *overrides(config)], ranks=2)
    shared = load_file(tmp_path / "two/model/model.safetensors")
    for part in "q_proj.input_global_scale", "k_scale", "v_scale":
        key = f"model.layers.0.self_attn.{part}"
        assert shared[key].equal(alone[key])
        assert (alone[key] != 1).all()


def test_a_hybrid_wrapper_with_experts_trains_on_two_ranks_as_on_one(run, assets, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_moe", text_config={"head_dim": 32})
    config = assets.training(assets.text) | {"model": model, "quant.scheme": "w4a16", "train.steps": 2}
    config |= {"quant.calibration_tokens": 256, "objective": "labels"}
    alone = run("qat", *overrides(config))
    config |= {"train.batch_size": 1, "output_dir": tmp_path / "two"}
    complete(["run", "qat", "--device", "cpu", *overrides(config)], ranks=2)
    assert column(tmp_path / "two", "loss") == pytest.approx(alone.losses, rel=1e-3)
