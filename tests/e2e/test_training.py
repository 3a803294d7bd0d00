"""The trainer, against a plain transformers loop and against itself."""

import json
import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

import hwqat
from hwqat.config.schema import Optimizer
from hwqat.testing import make_model
from hwqat.train.schedule import learning_rate

pytestmark = pytest.mark.no_checkpoints


@pytest.fixture
def tokens(tmp_path):
    """Ten rows of unequal length, each with its first two tokens masked."""
    generator, path = torch.Generator().manual_seed(0), tmp_path / "tokens.jsonl"
    rows = [torch.randint(2, 320, (4 + 3 * n,), generator=generator).tolist() for n in range(10)]
    rows = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows]
    path.write_text("\n".join(map(json.dumps, rows)))
    return rows, (f"data.train={path}", f"data.eval={path}", "data.shuffle=false", "train.steps=null")


@pytest.mark.parametrize(("size", "accumulation"), [(4, 1), (2, 2), (1, 4)])
@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_any_accumulation_equals_a_plain_loop_over_large_batches(
    run, assets, tokens, name, size, accumulation
):
    rows, data = tokens
    finished = run(
        "full",
        *data,
        f"train.batch_size={size}",
        f"train.grad_accum={accumulation}",
        "train.clip_grad_norm=0.5",
        f"optimizer.name={name}",
        "optimizer.weight_decay=0.1",
    )

    model = AutoModelForCausalLM.from_pretrained(assets.model)
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
    optimizer = kind(model.parameters(), lr=1e-3, weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, 0, 3)
    for start, logged in zip((0, 4, 8), finished.metrics, strict=True):  # the last window is short
        batch = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[key]) for row in rows[start : start + 4]], True, pad
            )
            for key, pad in (("input_ids", 0), ("labels", -100))
        }
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected = loss.item(), norm.item(), schedule.get_last_lr()[0]
        assert (logged["loss"], logged["grad_norm"], logged["lr"]) == pytest.approx(expected, rel=1e-5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    for key, weight in finished.weights.items():
        torch.testing.assert_close(weight, model.get_parameter(key), atol=2e-4, rtol=0)


def test_packed_rows_have_the_loss_of_their_samples(run, tokens):
    settings = *tokens[1], "train.batch_size=10"
    packed, plain = run("full", *settings, "data.packed=true"), run("full", *settings)
    assert packed.losses == pytest.approx(plain.losses, rel=1e-5)
    assert packed.report.plan.decisions["data"] != plain.report.plan.decisions["data"]


def test_a_model_that_would_leak_between_packed_samples_is_refused(run, tmp_path):
    with pytest.raises(hwqat.UserError, match="cannot keep packed samples apart"):
        run("full", f"model={make_model(tmp_path / 'recurrent', 'mamba')}", "data.packed=true")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_schedules_rise_and_fall(schedule, rates):
    config = Optimizer(lr=1, schedule=schedule, warmup_steps=2)
    assert [learning_rate(config, step, 6) for step in range(6)] == pytest.approx([0.5, 1, *rates], abs=1e-6)


@pytest.mark.parametrize("recipe", ["full", "qat", "qat-lora", "dpo"])
@pytest.mark.usefixtures("ships_trained")
def test_a_memory_saver_gives_the_plain_runs_weights(run, recipe):
    savers, plain = ("train.activation_checkpointing", "optimizer.in_backward"), run(recipe).weights
    found = {saver: run(recipe, f"{saver}=true").weights for saver in savers}
    torch.testing.assert_close(found, dict.fromkeys(savers, plain), rtol=0, atol=0)


@pytest.fixture
def graphs(monkeypatch):
    """Those that a stand-in compiler was given."""
    from hwqat.backend.facade import Backend
    from hwqat.plugin import Capabilities

    graphs = []
    compiler = Capabilities(compile_backend=lambda graph, inputs: graphs.append(graph) or graph)
    monkeypatch.setattr(Backend, "capabilities", compiler)
    torch.compiler.reset()
    return graphs


@pytest.mark.parametrize("recipe", ["full", "qat"])
@pytest.mark.usefixtures("ships_trained")
def test_compiled_blocks_give_the_eager_losses(run, graphs, monkeypatch, recipe):
    # Compiled blocks leave out the backend's norms and attention, which sum in another order. One last bit
    # of difference flips an activation's code, so both sides do without them, and must then be equal.
    monkeypatch.delattr("hwqat_cpu.plugin.hwqat_model_kernels")
    assert run(recipe, "compile=true").losses == run(recipe).losses
    assert graphs


def test_compiled_blocks_stay_close_to_the_backends_model_kernels(run, graphs):
    assert run("full", "compile=true").losses == pytest.approx(run("full").losses, rel=1e-5)
    assert graphs


def test_bf16_compute_keeps_updates_that_bf16_weights_would_lose(run, assets):
    start = AutoModelForCausalLM.from_pretrained(assets.model).model.norm.weight
    moved = run("full", "dtype=bf16", "optimizer.lr=1e-5").weights["model.norm.weight"] - start
    assert 0 < moved.abs().min() <= moved.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.in_backward=true", "train.grad_accum=2"], "train.grad_accum"),
        (["optimizer.in_backward=true", "train.clip_grad_norm=1"], "train.clip_grad_norm"),
        (["train.master_weights=false"], "set dtype=bf16"),
        (["train.master_weights=false", "dtype=bf16", "optimizer.name=sgd"], "stochastic rounding"),
        (["profiler.enabled=true"], "the run has 3 steps"),
        (["data.train=null"], "needs data"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_in_the_plan(run, settings, message):
    with pytest.raises(hwqat.UserError, match=message):
        run("full", *settings, dry_run=True)


@pytest.mark.parametrize("recipe", ["full", "qat"])
def test_a_loss_that_is_not_finite_stops_the_run_and_saves_no_model(run, tmp_path, recipe):
    with pytest.raises(hwqat.RunError, match=r"diverged at step \d.*not finite"):
        run(recipe, "optimizer.lr=1e30")
    assert not (tmp_path / "run0/model").exists()


def test_validation_measures_the_held_out_rows(run):
    finished = run("full", "train.eval_every=2")
    assert [row["step"] for row in finished.metrics if "val_loss" in row] == [2, 3]
    assert math.exp(finished.metrics[-1]["val_loss"]) == pytest.approx(
        finished.report.quality.result.perplexity, rel=1e-5
    )


def test_the_saved_config_repeats_the_run(run, tmp_path):
    first = run("lora", "seed=7", "lora.dropout=0.2")
    hwqat.run("lora", "cpu", first.folder / "config.yaml", overrides=[f"output_dir={tmp_path / 'again'}"])
    weights = Path("model/model.safetensors")
    assert (tmp_path / "again" / weights).read_bytes() == (first.folder / weights).read_bytes()
    assert run("lora", "seed=8", "lora.dropout=0.2").losses != first.losses


def test_the_profiler_traces_only_its_active_steps(run):
    folder = run("full", "train.steps=5", "profiler.enabled=true").folder
    events = json.loads((folder / "profile/trace_1.json").read_text())["traceEvents"]
    assert {e["name"] for e in events if e["name"].startswith("ProfilerStep")} == {
        "ProfilerStep#2",
        "ProfilerStep#3",
    }


def test_tensorboard_and_wandb_get_every_step(run, monkeypatch):
    import wandb

    logged, log = [], wandb.Run.log
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(
        wandb.Run, "log", lambda self, row, step: logged.append(row["loss"]) or log(self, row, step=step)
    )
    finished = run("full", "loggers=tensorboard,wandb")
    wandb.teardown()
    board = EventAccumulator(str(finished.folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in board] == pytest.approx(finished.losses)
    assert logged == finished.losses
    assert list(finished.folder.glob("wandb/offline-run-*/*.wandb"))
