"""The stages before training, and all of `quantize`, outlive a kill."""

import shutil
from collections import Counter
from threading import Semaphore

import pytest

import hwqat
from hwqat.backend.facade import Backend
from hwqat.calibration import calibration_set, progress
from hwqat.calibration import model as calibration
from hwqat.pipeline import job, measuring, quantizing
from hwqat.recipe import find_recipe
from hwqat.testing import make_model

pytestmark = [pytest.mark.harmless_patches, pytest.mark.own_stages]

BLOCKS = 3
WORK = {
    measuring: ("write_self_text", "continuations", "_scored"),
    quantizing: ("allocate",),
    calibration_set: ("measure_sensitivity",),
    calibration: ("calibrate_embeddings", "calibrate_block"),
}
SELF = {"data.train": "self", "data.eval": "self", "quant.calibration_tokens": 192, "data.max_seq_len": 16}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=BLOCKS, intermediate_size=64)


@pytest.fixture
def start(assets, deep, tmp_path, monkeypatch):
    """Run, and return how often each piece of work was begun. `kill` ends it at the n-th call of one."""
    # Plain rounding would hide the rest.
    monkeypatch.setattr(job, "best", lambda models: list(models)[-1])

    def start(*overrides, recipe="quantize", folder="run", kill=None, **options):
        config = find_recipe(recipe).example(assets) | SELF | {"model": deep, "output_dir": tmp_path / folder}
        begun = Counter()

        def counted(name, plain):
            def call(*arguments):
                begun[name] += 1
                if kill == (name, begun[name]):
                    raise Killed
                return plain(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for module, name in ((owner, name) for owner in WORK for name in WORK[owner]):
                patch.setattr(module, name, counted(name, getattr(module, name)))
            if kill:
                with pytest.raises(Killed):
                    hwqat.run(recipe, "cpu", config, overrides=overrides, **options)
            else:
                hwqat.run(recipe, "cpu", config, overrides=overrides, **options)
        return begun

    return start


def weights(folder):
    (path,) = folder.glob("model/*.safetensors")
    return path.read_bytes()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("quantize", ["quant.scheme=w4a8"]),
        ("quantize", ["quant.scheme=iq4_nl", "quant.bits=6.5"]),
        ("qat", ["objective=distill", "train.steps=1"]),
    ],
)
def test_a_killed_run_repeats_nothing_that_it_finished(start, tmp_path, recipe, settings):
    start(*settings, recipe=recipe, folder="whole")
    start(*settings, recipe=recipe, kill=("calibrate_block", 3))
    assert start(*settings, recipe=recipe, resume=True) == {
        "calibrate_block": BLOCKS - 2,
        "_scored": 1 + (recipe == "qat"),
    }
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
    kept = {path.name.partition("-")[0] for path in tmp_path.glob("run/.s*/*")}
    assert kept == ({"text", "float", "rounded", "calibrated"} if recipe == "qat" else set())
    assert start(*settings, recipe=recipe, resume=True) == {}


def test_the_same_command_goes_on_without_the_flag_and_overwrite_starts_again(start):
    start(kill=("continuations", 1))
    assert "write_self_text" not in start(kill=("calibrate_block", 2))
    assert start(overwrite=True)["write_self_text"] == 1


def test_a_kill_while_a_budget_is_spent_keeps_the_float_models_measurements(start):
    start("quant.scheme=iq4_nl", "quant.bits=6.5", kill=("allocate", 1))
    again = start("quant.scheme=iq4_nl", "quant.bits=6.5", resume=True)
    assert again == {"allocate": 1, "_scored": 2, "calibrate_embeddings": 1, "calibrate_block": BLOCKS}


def test_stages_of_other_settings_are_refused_under_resume_and_else_made_again(start):
    start(kill=("calibrate_block", 2))
    with pytest.raises(hwqat.UserError, match="seed was 0 and is now 1"):
        start("seed=1", resume=True)
    with pytest.raises(hwqat.UserError, match="run of quantize, which qat cannot resume"):
        start(recipe="qat", resume=True)
    assert start("seed=1")["calibrate_block"] == BLOCKS


def test_another_scheme_reuses_only_the_stages_that_do_not_depend_on_it(start, tmp_path):
    start("quant.scheme=w4a16", folder="whole")
    start(kill=("calibrate_block", 2))
    assert start("quant.scheme=w4a16") == {"_scored": 2, "calibrate_embeddings": 1, "calibrate_block": BLOCKS}
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors"])
def test_no_stage_is_reused_once_a_file_of_the_model_has_changed(start, deep, tmp_path, name):
    path = shutil.copytree(deep, tmp_path / "model") / name
    start(f"model={path.parent}", kill=("calibrate_block", 1))
    held = path.read_bytes()
    path.write_bytes(held + b" " if path.suffix == ".json" else held[:-4] + bytes(4))
    again = start(f"model={path.parent}", kill=("calibrate_block", 1))
    assert (again["write_self_text"], again["measure_sensitivity"]) == (1, 1)


def test_a_run_that_overwrites_keeps_the_old_result_until_it_is_resumed(start, tmp_path):
    start("seed=1", folder="whole")
    start()
    old = weights(tmp_path / "run")
    start("seed=1", overwrite=True, kill=("calibrate_block", BLOCKS))
    assert weights(tmp_path / "run") == old
    assert start("seed=1", "max_memory=100GB", resume=True) == {"calibrate_block": 1, "_scored": 1}
    assert weights(tmp_path / "run") == weights(tmp_path / "whole") != old


def test_a_damaged_or_missing_stage_is_made_again(start, tmp_path):
    start(folder="whole")
    start(kill=("calibrate_block", 3))
    (path,) = tmp_path.glob("run/.stages/block_1-*/tensors.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    shutil.rmtree(*tmp_path.glob("run/.stages/sensitivity-*"))
    assert start(resume=True) == {"measure_sensitivity": 1, "calibrate_block": BLOCKS, "_scored": 1}
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_a_disk_without_room_for_the_blocks_is_named_before_any_work(start, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=400_000)  # which would hold the result
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(job, "load_float", None)
    with pytest.raises(hwqat.RunError, match="disk is too full: the run takes at least"):
        start()


def test_large_hidden_states_are_not_kept_for_every_block_and_a_restart_redoes_those(
    start, tmp_path, monkeypatch
):
    start(folder="whole")
    monkeypatch.setattr(progress, "STATE_BYTES_A_SECOND", 1)
    start(kill=("calibrate_block", 3))
    assert start(kill=("_scored", 1))["calibrate_block"] == BLOCKS
    assert "calibrate_block" not in start()
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_a_device_with_its_own_memory_goes_on_while_a_block_is_written(start, tmp_path, monkeypatch):
    start(folder="whole")
    begun, write, calibrate = Semaphore(0), progress.BlockProgress._write, calibration.calibrate_block

    def slow_write(self, place, *rest):
        """Finish only once the next block has begun."""
        assert place == BLOCKS - 1 or all(begun.acquire(timeout=20) for _ in range(1 if place else 2))
        return write(self, place, *rest)

    monkeypatch.setattr(Backend, "shares_host_memory", False)
    monkeypatch.setattr(progress.BlockProgress, "_write", slow_write)
    monkeypatch.setattr(
        calibration, "calibrate_block", lambda *given: (begun.release(), calibrate(*given))[1]
    )
    assert start()["calibrate_block"] == BLOCKS
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
