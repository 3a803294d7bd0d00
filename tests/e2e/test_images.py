"""Image-text models, and images in the data. The model's own processor is the reference."""

import base64
import json
import os
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import hwqat
from hwqat.config.schema import TrainData
from hwqat.data.batches import Batch
from hwqat.data.samples import IGNORE
from hwqat.plan_log import PlanLog
from hwqat.planning.context import RunContext
from hwqat.sources.source import ModelSource
from hwqat.testing import make_model
from shortcuts import on_cpu

pytestmark = pytest.mark.no_checkpoints

COLOURS = {"red": "the cat", "blue": "a dog", "green": "my sister", "white": "one small bird"}
QUESTION, ANSWER = "the old king sees", "the cat paints."
FAMILIES = "idefics3", "gemma3", "gemma4", "qwen3_vl"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: make_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for colour in COLOURS:
        Image.new("RGB", (70, 50), colour).save(folder / f"{colour}.png")
    rows = [
        {
            "prompt": f"{QUESTION} {number}",
            "response": f"{name} follows {number * 7919}.",
            "image": f"{colour}.png",
        }
        for number in range(3)
        for colour, name in COLOURS.items()
    ]
    write(folder / "rows.jsonl", rows)
    write(
        folder / "mixed.jsonl", [*rows[:4], *({"prompt": "a", "response": name} for name in COLOURS.values())]
    )
    return folder


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(model, path, pairs=False, **settings):
    run = RunContext("eval", on_cpu(), log := PlanLog())
    config = TrainData(eval=str(path), max_eval_tokens=None, **settings)
    return list(run.open_data(config, ModelSource(model), pairs).held_out), log.for_report()["notes"]


def chat(*parts, answer=ANSWER):
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts],
        },
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def by_the_processor(model, messages, **options):
    return ModelSource(model).processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def shown(folder, colour):
    return {"type": "image", "image": Image.open(folder / f"{colour}.png")}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_gives_the_processors_inputs_and_learns_only_the_answer(models, folder, family):
    row = {
        "messages": chat({"type": "image"}, QUESTION, {"type": "image"}),
        "images": ["red.png", "blue.png"],
    }
    (sample,), _ = read(models[family], write(folder / "one.jsonl", [row]))
    expected = by_the_processor(models[family], chat(shown(folder, "red"), QUESTION, shown(folder, "blue")))
    batch = Batch.of([sample], torch.device("cpu"))
    found = {"input_ids": batch.input_ids, **batch.images}
    assert found.keys() == expected.keys() - {"attention_mask"}
    assert all(x.equal(expected[key]) for key, x in found.items())
    labels = sample.table[1]
    assert ModelSource(models[family]).tokenizer.decode(labels[labels != IGNORE]) == f"{ANSWER}<|end|>"


def forms(folder):
    data = (folder / "red.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    sharegpt = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
    return {
        "llama-factory.jsonl": {"conversations": sharegpt, "images": ["red.png"]},
        "alpaca.jsonl": {
            "instruction": f"<image>{QUESTION}",
            "output": ANSWER,
            "images": [str(folder / "red.png")],
        },
        "no-place.jsonl": {"prompt": QUESTION, "response": ANSWER, "image": "red.png"},
        "openai.jsonl": {"messages": chat({"type": "image_url", "image_url": {"url": url}}, QUESTION)},
        "qwen.jsonl": {"messages": chat({"type": "image", "image": (folder / "red.png").as_uri()}, QUESTION)},
        "trl.parquet": {
            "messages": chat({"type": "image", "text": None, "index": 0}, QUESTION),
            "images": [{"bytes": data, "path": "elsewhere.png"}],
        },
    }


def test_every_way_to_write_an_image_gives_the_same_sample(models, folder):
    expected = by_the_processor(models["qwen3_vl"], chat(shown(folder, "red"), QUESTION))
    for name, row in forms(folder).items():
        (sample,), notes = read(models["qwen3_vl"], write(folder / name, [row]))
        batch = Batch.of([sample], torch.device("cpu"))
        assert batch.input_ids.equal(expected["input_ids"]), name
        assert batch.images["pixel_values"].equal(expected["pixel_values"]), name
        assert not notes, name


def test_a_photo_is_turned_as_its_camera_says(models, folder):
    image, exif = Image.linear_gradient("L").convert("RGB"), Image.Exif()
    exif[0x0112] = 3
    image.rotate(180).save(folder / "turned.png", exif=exif)
    row = {"prompt": QUESTION, "response": ANSWER, "image": "turned.png"}
    samples, _ = read(models["gemma3"], write(folder / "turned.jsonl", [row]))
    expected = by_the_processor(models["gemma3"], chat({"type": "image", "image": image}, QUESTION))
    assert Batch.of(samples, torch.device("cpu")).images["pixel_values"].equal(expected["pixel_values"])


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"image": "absent.png"}, {}, r"line 1: there is no image absent\.png in "),
        ({"image": "rows.jsonl"}, {}, r"the image .*rows\.jsonl cannot be read"),
        ({"image": "https://example.invalid/a.png"}, {}, "downloads no image"),
        (
            {"image": "red.png", "prompt": "<image><image>"},
            {},
            "2 places for images, and its images column has 1",
        ),
        ({"image": "red.png"}, {"max_seq_len": 6}, r"or an image to data\.max_seq_len=6"),
        ({"image": "red.png"}, {"image_options": ["do_splitting=false"]}, "Did you mean do_image_splitting"),
    ],
)
def test_a_bad_image_is_named(models, folder, row, settings, message):
    path = write(folder / "bad.jsonl", [{"prompt": QUESTION, "response": ANSWER} | row])
    with pytest.raises(hwqat.UserError, match=message):
        read(models["idefics3"], path, **settings)


def test_a_text_model_refuses_an_image_part_and_names_an_image_column(assets, folder):
    with pytest.raises(hwqat.UserError, match="no processor for images"):
        read(assets.model, write(folder / "part.jsonl", [forms(folder)["qwen.jsonl"]]))
    assert "Unused columns" in read(assets.model, folder / "rows.jsonl")[1][0]


def test_image_options_reach_the_processor(models, folder):
    options = ["do_image_splitting=true", "size={longest_edge: 128}"]
    samples, _ = read(models["idefics3"], folder / "rows.jsonl", image_options=options)
    assert Batch.of(samples[:1], torch.device("cpu")).images["pixel_values"].shape[1] == 5


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_vl"])
def test_eval_gives_transformers_loss_on_rows_with_and_without_images(run, models, folder, family):
    model, loss, count = AutoModelForImageTextToText.from_pretrained(models[family]), 0.0, 0
    for sample in read(models[family], folder / "mixed.jsonl")[0]:
        batch, labels = Batch.of([sample], torch.device("cpu")), torch.tensor(sample.table[1:2]).long()
        loss += (
            model(input_ids=batch.input_ids, labels=labels, **batch.images).loss.item() * sample.supervised
        )
        count += sample.supervised
    settings = f"data.eval={folder}/mixed.jsonl", "data.max_seq_len=128", "data.max_eval_tokens=null"
    found = run("eval", f"model={models[family]}", *settings).report.quality.result.perplexity
    assert found == pytest.approx(torch.tensor(loss / count).exp().item(), rel=1e-4)


@pytest.mark.usefixtures("ships_trained")
def test_qat_on_images_gives_a_whole_model_that_answers_as_in_transformers(run, models, folder):
    settings = f"data.train={folder}/rows.jsonl", "quant.scheme=w4a16", "report_samples=1"
    finished = run("qat", f"model={models['idefics3']}", *settings)
    assert "(11 with images)" in finished.report.plan.decisions["data"]
    assert finished.report.quality.calibrated.kl < finished.report.quality.ptq.kl
    model, info = AutoModelForImageTextToText.from_pretrained(finished.model, output_loading_info=True)
    assert not any(info.values())
    before = load_file(Path(models["idefics3"], "model.safetensors"))
    towers = [key for key in before if "vision_model" in key or "connector" in key]
    assert all(finished.weights[key].equal(before[key]) for key in towers)
    processor = AutoProcessor.from_pretrained(finished.model)
    inputs = processor.apply_chat_template(
        chat(shown(folder, "blue"), QUESTION)[:1],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    written = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    ours = run("generate", f"model={finished.model}", f"prompt={QUESTION}", f"images={folder}/blue.png")
    assert ours.report.text == processor.decode(written, skip_special_tokens=True)


def test_a_pattern_reaches_a_tower_only_if_it_names_it(run, models):
    def quantized(layers):
        settings = f"model={models['idefics3']}", "quant.init=rtn", "data.train=null", "data.eval=null"
        found = run("quantize", *settings, "quant.scheme=w4a16", f"quant.layers={layers}").report.layers
        return {layer.name for layer in found if layer.scheme == "w8a16"}

    assert {"text_model" in name for name in quantized("q_proj=w8a16")} == {True}
    assert {"vision_model" in name for name in quantized("vision_model=w8a16")} == {True}


def test_only_the_targets_are_trained(run, models, folder):
    finished = run(
        "full",
        f"model={models['gemma3']}",
        f"data.train={folder}/rows.jsonl",
        "train.targets=multi_modal_projector",
    )
    before = load_file(Path(models["gemma3"], "model.safetensors"))
    assert {key.split(".")[0] for key, x in finished.weights.items() if not x.equal(before[key])} == {
        "multi_modal_projector"
    }
    with pytest.raises(hwqat.UserError, match="work only on images"):
        run("full", f"model={models['gemma3']}", "train.targets=vision_tower", dry_run=True)


def test_dpo_learns_from_pairs_with_images_and_its_adapter_opens(run, models, folder):
    rows = [
        {"prompt": QUESTION, "chosen": name, "rejected": "no", "images": [f"{colour}.png"]}
        for colour, name in COLOURS.items()
    ]
    finished = run("dpo", f"model={models['qwen3_vl']}", f"data.train={write(folder / 'pairs.jsonl', rows)}")
    assert finished.losses[-1] < finished.losses[0]
    assert ModelSource(str(finished.folder / "adapter")).processor is not None


def test_what_images_rule_out_is_refused_by_the_plan(run, models, folder, tmp_path):
    data = f"model={models['idefics3']}", f"data.train={folder}/rows.jsonl"
    with pytest.raises(hwqat.UserError, match="cannot be packed"):
        run("full", *data, "data.packed=true", dry_run=True)
    teacher = shutil.copytree(models["idefics3"], tmp_path / "teacher")
    (teacher / "processor_config.json").write_text('{"image_seq_len": 16}')
    with pytest.raises(hwqat.UserError, match="does not process them"):
        run("distill", *data, f"teacher={teacher}", dry_run=True)


def test_a_wrapper_writes_its_own_text_and_learns_text_chats(run, models, assets):
    own = "data.train=self", "objective=auto", "data.max_seq_len=16", "quant.calibration_tokens=128"
    assert run("qat", f"model={models['gemma4']}", *own, "train.steps=1").report.quality.calibrated.kl > 0
    sample, *_ = read(models["qwen3_vl"], assets.chat)[0]
    answer = json.loads(Path(assets.chat).read_text().splitlines()[0])["messages"][1]["content"]
    labels = sample.table[1]
    assert ModelSource(models["qwen3_vl"]).tokenizer.decode(labels[labels != IGNORE]) == f"{answer}<|end|>"


@pytest.mark.skipif(not os.environ.get("HWQAT_TORCHTUNE_CONFIGS"), reason="needs torchtune's configs")
def test_torchtunes_vision_config_trains_adapters_in_the_encoder_and_the_fusion(folder, tmp_path):
    path = Path(os.environ["HWQAT_TORCHTUNE_CONFIGS"], "llama3_2_vision/11B_lora_single_device.yaml")
    opened = AutoModelForImageTextToText.from_pretrained(model := make_model(tmp_path / "model", "mllama"))
    opened.model.language_model.layers[3].cross_attn_attn_gate.data.fill_(1)  # a new one shuts the images out
    opened.save_pretrained(model)
    texts = [{"user": QUESTION, "assistant": ANSWER, "source": "x"}]
    rows = write(folder / "cauldron.jsonl", [{"images": [f"{one}.png"], "texts": texts} for one in COLOURS])
    changes = [f"checkpointer.checkpoint_dir={model}", f"output_dir={tmp_path / 'out'}", "dtype=fp32"]
    changes += [
        "dataset.source=json",
        f"dataset.data_files={rows}",
        "~dataset.subset",
        "tokenizer.max_seq_len=64",
    ]
    hwqat.run(
        "lora", "cpu", path, overrides=[*changes, "report_samples=1", "lr_scheduler.num_warmup_steps=0"]
    )
    adapter = load_file(tmp_path / "out/adapter/adapter_model.safetensors")
    learnt = " ".join(key for key, x in adapter.items() if "lora_B" in key and x.any())
    assert all(part in learnt for part in ("vision_model", "multi_modal_projector", "layers.3.cross_attn"))
    assert "language_model.layers.0" not in learnt
