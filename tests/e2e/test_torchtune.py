"""torchtune's configs and command lines. HWQAT_TORCHTUNE_CONFIGS names a copy of its recipes/configs."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import hwqat
from hwqat.cli.main import main
from hwqat.config.loading import load_config
from hwqat.running.registry import find_recipe, ready_configs
from hwqat.running.request import read_request

CONFIGS = Path(os.environ.get("HWQAT_TORCHTUNE_CONFIGS", "/nonexistent"))
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="HWQAT_TORCHTUNE_CONFIGS is not a folder")
MINE = """
root: /data
output_dir: ${root}/out
model:
  _component_: torchtune.models.qwen3.qlora_qwen3_4b
  lora_attn_modules: [q_proj, output_proj]
  lora_rank: 4
tokenizer: {_component_: torchtune.models.qwen3.qwen3_tokenizer, path: vocab.json, max_seq_len: 512}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${root}/qwen
  output_dir: ${output_dir}
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: csv
  data_files: a.csv
  split: train[:90%]
  column_map: {input: question, output: answer}
optimizer: {_component_: bitsandbytes.optim.PagedAdamW8bit, lr: 2e-5}
batch_size: 3
gradient_accumulation_steps: ${batch_size}
"""


@pytest.fixture
def translated(tmp_path):
    def translated(*overrides, text=MINE):
        (tmp_path / "mine.yaml").write_text(text)
        request = read_request(None, tmp_path / "mine.yaml", overrides)
        translated.notes = "\n".join(request.notes)
        return load_config(find_recipe(request.recipe).config, request.settings)

    return translated


def test_a_users_own_config_translates_by_rule(translated):
    config = translated("root=/mnt", "batch_size=5")
    assert (config.model, config.output_dir) == ("/mnt/qwen", "/mnt/out")
    assert (config.lora.targets, config.lora.rank, config.lora.alpha) == (["q_proj", "o_proj"], 4, 16)
    assert config.lora.quantize_base
    assert (config.data.train, config.data.max_seq_len) == (["a.csv:train[:90%]"], 512)
    assert (config.data.columns.prompt, config.data.columns.response) == ("question", "answer")
    assert (config.train.batch_size, config.train.grad_accum) == (5, 5)
    optimizer = config.optimizer
    assert (optimizer.name, optimizer.lr, optimizer.weight_decay) == ("adamw-8bit", 2e-5, 0.01)
    assert (optimizer.schedule, optimizer.warmup_steps) == ("constant", 0)
    assert "adamw-8bit stands in for PagedAdamW8bit" in translated.notes


def test_overrides_work_as_in_torchtune_and_hwqats_own_win(translated):
    config = translated(
        "optimizer=torch.optim.SGD",
        "~dataset.split",
        "tokenizer.max_seq_len=None",
        "dataset.new_system_prompt=a=b",
        "tokenizer.prompt_template=torchtune.data.QuestionAnswerTemplate",
        "train.batch_size=7",
    )
    assert (config.optimizer.name, config.data.train, config.data.max_seq_len) == ("sgd", ["a.csv"], None)
    assert (config.data.system, config.data.templates.user) == ("a=b", "Question: {content}\n\nAnswer: ")
    assert config.train.batch_size == 7


def test_a_list_of_data_sets_is_concatenated(translated):
    settings = yaml.safe_load(MINE)
    settings["dataset"] = [settings["dataset"], {"_component_": "torchtune.datasets.slimorca_dataset"}]
    config = translated(text=yaml.safe_dump(settings))
    assert (config.data.train, config.data.format) == (
        ["a.csv:train[:90%]", "Open-Orca/SlimOrca-Dedup"],
        "auto",
    )
    with pytest.raises(hwqat.UserError, match="train_on_input differs"):
        translated("dataset.1.train_on_input=True", text=yaml.safe_dump(settings))


def test_lora_dropout_under_qat_is_replaced_with_a_line(translated):
    config = translated(
        "model=torchtune.models.qwen3.lora_qwen3_4b",
        "model.lora_dropout=0.05",
        "fake_quant_after_n_steps=9",
        "quantizer._component_=torchtune.training.quantization.Int8DynActInt4WeightQATQuantizer",
    )
    assert (config.lora.dropout, config.quant.group_size, config.quant.start_step) == (0, 256, 9)
    assert "model.lora_dropout: none" in translated.notes


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "checkpointer=torchtune.training.FullModelMetaCheckpointer",
            "Meta's format. hwqat reads Hugging Face",
        ),
        ("checkpointer=torchtune.training.FullModelTorchTuneCheckpointer", "torchtune's own format"),
        ("checkpointer.checkpoint_files=[model-8da4w.ckpt]", "model/ folder that `hwqat run quantize`"),
        (
            "checkpointer.recipe_checkpoint=recipe_state.pt",
            "checkpointer.recipe_checkpoint cannot be honoured",
        ),
        ("optimizer=torch.optim.Adagrad", "no Adagrad"),
        ("optimizer.amsgrad=True", "optimizer.amsgrad: not a key"),
        ("epohcs=2", "epohcs: not a key"),
        ("dataset=antigravity.fly", "fly is not one of torchtune's"),
        ("model=antigravity.fly", "antigravity.fly is not one of torchtune's"),
        ("~nothing", "no such key to remove"),
        ("root=${output_dir}", "cycle"),
        ("root=${nowhere}", "${nowhere}"),
        ("root=${oc.env:NO_SUCH_VARIABLE}", "NO_SUCH_VARIABLE"),
        ("root=${${output_dir}}", "one reference inside another"),
        ("dtype=fp16", "dtype='fp16'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_and_never_imported(translated, override, message):
    with pytest.raises(hwqat.UserError) as raised:
        translated(override)
    assert message in str(raised.value)
    assert "antigravity" not in sys.modules


def test_references_that_multiply_are_refused_before_they_are_expanded(translated):
    doubling = [f"a{n}=${{a{n - 1}}}${{a{n - 1}}}" for n in range(1, 30)]
    with pytest.raises(hwqat.UserError, match="expand past the limit"):
        translated("a0=ha", *doubling)


def test_the_printed_config_is_the_translation(translated, tmp_path):
    expected = translated("epochs=4")
    printed = (
        CliRunner().invoke(main, ["recipes", "translate", str(tmp_path / "mine.yaml"), "epochs=4"]).stdout
    )
    assert printed.startswith("# hwqat run lora --config FILE\n")
    (tmp_path / "native.yaml").write_text(printed)
    assert load_config(type(expected), tmp_path / "native.yaml") == expected


@pytest.mark.parametrize("name", ready_configs())
def test_a_ready_config_plans_a_run_of_the_recipe_that_it_names(assets, tmp_path, name):
    recipe = ready_configs()[name].read_text().split()[1].removesuffix(":")
    small = [
        f"model={assets.model}",
        f"data.train={assets.chat}",
        "data.max_seq_len=64",
        "quant.group_size=32",
    ]
    report = hwqat.run(recipe, "cpu", name, overrides=[*small, f"output_dir={tmp_path}"], dry_run=True)
    assert "group 32" in report.plan.decisions["scheme"]


@needs_configs
def test_every_config_translates_and_each_other_is_refused_with_its_reason():
    for path in CONFIGS.rglob("*.yaml"):
        name, parallel = (
            str(path.relative_to(CONFIGS)),
            yaml.safe_load(path.read_text()).get("tensor_parallel_dim", 1),
        )
        reasons = {
            "PPO": "ppo" in name,
            "tensor parallel": parallel > 1 or "generation_distributed" in name,
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            with pytest.raises(hwqat.UserError, match=reason):
                read_request(None, path, ["model_dir=."])  # which one of them uses, and does not set
            continue
        request = read_request(None, path, [])
        by_name = {
            "qat_lora": "qat-lora",
            "qat": "qat",
            "KD": "distill",
            "dpo": "dpo",
            "lora": "lora",
            "dora": "lora",
            "eval": "eval",
            "generation": "generate",
            "quantization": "quantize",
            "full": "full",
        }
        assert request.recipe == next(recipe for word, recipe in by_name.items() if word in name), name
        assert load_config(find_recipe(request.recipe).config, request.settings).model.startswith("/"), name


@needs_configs
@pytest.mark.parametrize(
    ("recipe", "file", "packed"),
    [
        ("qat_distributed", "older/7B_qat_full", True),
        ("qat_lora_finetune_distributed", "llama3_2/1B_qat_lora", True),
        ("full_finetune_single_device", "llama3_2/1B_full", False),
        ("lora_finetune_single_device", "llama3/8B_qdora_single_device", False),
        ("knowledge_distillation_single_device", "qwen2/1.5_to_0.5B_KD_lora_single_device", False),
        ("lora_dpo_single_device", "llama3_1/8B_lora_dpo_single_device", False),
        ("full_dpo_distributed", "llama3_1/8B_full_dpo", False),
        ("quantize", "quantization", True),
        ("generate", "generation", False),
        ("dev/generate_v2", "llama2/generation_v2", False),
        ("eleuther_eval", "eleuther_evaluation", False),
    ],
)
def test_a_config_of_each_family_runs(assets, tmp_path, own_task, recipe, file, packed):
    path, rows = CONFIGS / f"{file}.yaml", tmp_path / "rows.json"
    row = {
        "instruction": "a",
        "input": "",
        "output": "the cat",
        "question": "a",
        "response_j": "b",
        "response_k": "c",
    }
    rows.write_text(json.dumps([row] * 40))
    keys, out = yaml.safe_load(path.read_text()), tmp_path / "out"
    changes = {
        "checkpointer": [f"checkpointer.checkpoint_dir={assets.model}", f"output_dir={out}"],
        "ref_checkpointer": [f"ref_checkpointer.checkpoint_dir={assets.model}"],
        "teacher_checkpointer": [f"teacher_checkpointer.checkpoint_dir={assets.teacher}"],
        "dataset": [
            "dataset.source=json",
            f"dataset.data_files={rows}",
            "max_steps_per_epoch=2",
            "batch_size=1",
        ],
        "quantizer": ["quantizer.groupsize=32", "quant.calibration_tokens=256", "data.max_eval_tokens=256"],
        "tasks": [f"tasks=[{own_task('the cat')}]", "max_seq_length=64"],
        "max_new_tokens": ["max_new_tokens=3"],
    }
    overrides = [change for key in changes if keys.get(key) for change in changes[key]]
    result = CliRunner().invoke(main, ["run", recipe, "--config", str(path), "--device", "cpu", *overrides])
    assert result.exit_code == 0, result.output
    report = json.loads((out / "report.json").read_text())
    assert (report.get("quantized_share", 0) > 0.5) == packed
    if "dataset" in keys:
        assert report["speed"]["steps"] == 2
