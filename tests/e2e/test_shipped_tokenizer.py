"""A result's tokenizer splits text as the source's tokenizer.json does, in each runtime."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hwqat
from e2e.editing import read
from e2e.in_runtimes import needs, tokens_in_mlx, tokens_in_vllm
from e2e.tokenizer_kinds import CLASSES, texts, with_tokenizer
from hwqat.config.schema import TrainData
from hwqat.data.readers import DataSource
from hwqat.data.tokenizing import Tokenizing
from hwqat.inference.generation import TextGenerator
from hwqat.plan_log import PlanLog
from hwqat.sources.source import ModelSource
from hwqat.targets import own_process
from hwqat.targets.gguf.server import serving

kinds = pytest.mark.parametrize("kind", CLASSES)


def check_alike(split, published, frame="{}"):
    @given(texts)
    def check(text):
        text = frame.format(text)
        assert split(text) == published.encode(text, add_special_tokens=False).ids

    check()


@kinds
def test_in_transformers_and_in_tokenizer_json(tmp_path, kind):
    folder, published = with_tokenizer(tmp_path / "source", kind)
    hwqat.export(folder, "float", tmp_path / "out")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    check_alike(lambda text: loaded(text, add_special_tokens=False).input_ids, published)
    shipped = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))  # which ExecuTorch's runner takes
    check_alike(lambda text: shipped.encode(text, add_special_tokens=False).ids, published)
    assert loaded("a").input_ids == published.encode("a").ids


@kinds
@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
def test_in_llama_cpp(tmp_path, kind, capsys):
    folder, published = with_tokenizer(tmp_path / "source", kind)
    hwqat.export(folder, "gguf", tmp_path / "m.gguf")
    said = capsys.readouterr().err
    assert "into other tokens" not in said
    assert ("plain text may begin with another" in said) == (kind == "pieces")
    with serving(tmp_path / "m.gguf", 64) as ask:
        frame = "<|im_start|>user\n{}<|im_end|>" if kind == "pieces" else "{}"
        check_alike(lambda text: ask("/tokenize", content=text, add_special=True)["tokens"], published, frame)


@kinds
@needs("mlx", "mlx-lm")
def test_in_mlx(tmp_path, kind):
    folder, published = with_tokenizer(tmp_path / "source", kind)
    hwqat.export(folder, "mlx", tmp_path / "out")
    check_alike(lambda text: own_process.call(tokens_in_mlx, tmp_path / "out", text), published)


@kinds
@needs("vllm")
def test_in_vllm(tmp_path, kind):
    folder, published = with_tokenizer(tmp_path / "source", kind)
    hwqat.export(folder, "vllm", tmp_path / "out")
    check_alike(lambda text: own_process.call(tokens_in_vllm, tmp_path / "out", text), published)


def test_truncation_and_padding_that_were_saved_in_passing_do_not_ship(tmp_path, capsys):
    folder, published = with_tokenizer(tmp_path / "source", "digits")
    published.enable_truncation(4)
    published.enable_padding(length=16, pad_token="<unk>")
    published.save(str(folder / "tokenizer.json"))
    hwqat.export(folder, "float", tmp_path / "out")
    assert "with truncation or padding on" in capsys.readouterr().err
    assert len(Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode("1234567").ids) == 7
    assert "max_length" not in read(tmp_path / "out/tokenizer_config.json")


def test_the_library_saves_what_a_trainer_changed_on_purpose_and_no_more(tmp_path):
    folder, published = with_tokenizer(tmp_path / "source", "digits")
    (folder / "LICENSE").write_text("mine")
    tokenizer = AutoTokenizer.from_pretrained(
        folder, padding_side="left", model_max_length=8, add_eos_token=True
    )
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer(["a", "b c"], padding="max_length", truncation=True)
    model = hwqat.prepare(AutoModelForCausalLM.from_pretrained(folder, use_cache=False))
    hwqat.save(model, tmp_path / "out", tokenizer=tokenizer)
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    check_alike(lambda text: saved(text).input_ids, published)
    assert (saved.pad_token_id, saved.padding_side) == (tokenizer.pad_token_id, "right")
    assert saved.model_max_length > 8
    assert read(tmp_path / "out/tokenizer.json")["truncation"] is None
    assert read(tmp_path / "out/config.json")["use_cache"]
    assert (tmp_path / "out/LICENSE").read_text() == "mine"
    assert tokenizer.backend_tokenizer.truncation  # the user's own is left as it is


def test_mistrals_own_tokenizer_is_not_taken_where_it_is_installed(tmp_path, monkeypatch):
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto as auto

    folder, published = with_tokenizer(tmp_path / "source", "digits", family="mistral")
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(auto, "is_mistral_common_available", lambda: True)
    monkeypatch.setattr(mistral, "resolve_mistral_format", lambda *_, **__: (True, None))
    assert ModelSource(str(folder)).tokenizer("a   12").input_ids == published.encode("a   12").ids


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", {"text": "<s>the cat"}),
        ("rows.jsonl", {"prompt": "<s>the", "response": "cat"}),
        ("a.txt", "<s>the cat"),
    ],
)
def test_data_that_begins_with_bos_gets_no_second_one(tmp_path, name, content):
    tokenizer = ModelSource(str(with_tokenizer(tmp_path / "source", "llama 3", None)[0])).tokenizer
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    tokenizing = Tokenizing(TrainData(), tokenizer, 448, 256, PlanLog(), False)
    (sample,) = tokenizing.samples(DataSource.parse(str(tmp_path / name)), "train")
    assert (sample.table[0] == 1).nonzero()[0].tolist() == [0]


def test_a_prompt_gets_one_bos_and_no_eos(tmp_path):
    folder, _ = with_tokenizer(tmp_path / "source", "llama 3", "{{ bos_token }}{{ messages[0].content }}")
    tokenizer = AutoTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True)
    expected = [1, *tokenizer("the cat", add_special_tokens=False).input_ids]
    for text in "the cat", "<s>the cat":
        assert TextGenerator.text_prompt(tokenizer, text) == expected
        assert TextGenerator.chat_prompt(tokenizer, [{"role": "user", "content": text}]) == expected


def test_library_calibration_reads_one_bos(tmp_path):
    from hwqat.library.batches import unpadded_batches

    source = ModelSource(str(with_tokenizer(tmp_path / "source", "llama 3")[0]))
    found = unpadded_batches(
        torch.tensor([[1, 1, 7, 8], [1, 9, 1, 1]]), source, 64, torch.device("cpu"), PlanLog()
    )
    assert [one["input_ids"].tolist() for one in found] == [[[1, 7, 8]], [[1, 9, 1, 1]]]


@pytest.mark.parametrize(("recipe", "ships_it"), [("quantize", False), ("lora", True)])
def test_only_a_model_that_learns_the_plain_template_ships_it(run, assets, tmp_path, recipe, ships_it):
    folder = shutil.copytree(assets.model, tmp_path / "source")
    (folder / "chat_template.jinja").unlink()
    made = run(recipe, f"model={folder}", f"data.train={assets.chat}")
    assert Path(made.model, "chat_template.jinja").exists() == ships_it
