"""`publish/`, its card, and the origin that a model keeps from run to run."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import hwqat
from e2e.test_ollama import ONE_TOKEN, ollama  # noqa: F401
from e2e.test_pages import Page
from hwqat.output.report import Origin
from hwqat.sources.location import Location
from hwqat.sources.origin import read_origin
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf.file import GgufFile

pytestmark = [pytest.mark.no_checkpoints, pytest.mark.harmless_patches]

CARD = "---\nlicense: other\nlicense_name: acme-1\nlicense_link: LICENSE\n"
CARD += "language: en\nbase_model: acme/parent\n---\n"
BUDGET = "target=llama.cpp", "quant.scheme=q4_k_m", "quant.calibration_tokens=256"


@pytest.fixture
def from_hub(assets, tmp_path, monkeypatch):
    """A folder that stands for the hub's acme/Tiny-1."""
    folder = shutil.copytree(assets.model, tmp_path / "download")
    (folder / "README.md").write_text(CARD)
    (folder / "LICENSE").write_text("Be kind.")

    def read(at, hub_name):
        return read_origin(at, "acme/Tiny-1" if at.name == str(folder) else hub_name)

    monkeypatch.setattr("hwqat.sources.source.read_origin", read)
    return folder


def commands(card):
    return [
        shlex.split(line)
        for block in re.findall(r"```sh\n(.*?)```", card, re.DOTALL)
        for line in block.splitlines()
    ]


def test_the_licence_and_the_base_model_last_through_full_and_quantize(run, from_hub, monkeypatch, tmp_path):
    monkeypatch.setattr(GgufFile, "missing_runtime", lambda _: "It is left out of this test.")
    tuned = run("full", f"model={from_hub}")
    made = run("quantize", f"model={tuned.folder}", *BUDGET, "quant.size=80kB")
    folder, name = made.folder / "publish", f"Tiny-1-finetuned-{made.report.description.label}"
    assert sorted(os.listdir(folder)) == ["LICENSE", "README.md", f"{name}.Modelfile", f"{name}.gguf"]
    assert (folder / f"{name}.gguf").samefile(made.folder / "model.gguf")
    card = ModelCard.load(folder / "README.md")
    expected = {"license": "other", "license_name": "acme-1", "language": ["en"], "library_name": "gguf"}
    expected |= {"base_model": "acme/Tiny-1", "base_model_relation": "finetune"}
    assert {key: card.data.get(key) for key in expected} == expected
    assert str(tmp_path) not in card.content
    assert "<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n" in card.text
    assert Page(MarkdownIt("commonmark").enable("table").render(card.text)).links[1:] == [f"./{name}.gguf"]
    fields = gguf.GGUFReader(made.folder / "model.gguf").fields
    keys = "name", "license.name", "base_model.0.repo_url"
    assert [fields[f"general.{key}"].contents() for key in keys] == [
        "Tiny-1-finetuned",
        "acme-1",
        "https://huggingface.co/acme/Tiny-1",
    ]
    hwqat.export(made.folder, "gguf", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == (made.folder / "model.gguf").read_bytes()


def test_a_model_that_only_imitates_is_published_as_a_quantized_one(run, from_hub):
    made = run("qat", f"model={from_hub}")
    card = ModelCard.load(made.folder / "publish/README.md").data
    assert (card.model_name, card.get("base_model_relation")) == ("Tiny-1", "quantized")
    assert sorted(os.listdir(made.folder / "publish")) == sorted(os.listdir(made.model))
    assert ModelSource(str(made.folder / "publish")).origin == made.report.description.origin


@pytest.mark.parametrize(
    ("name", "card", "origin"),
    [
        (
            "mine",
            CARD,
            {"license": "other", "license_name": "acme-1", "license_link": "LICENSE", "language": ["en"]},
        ),
        ("mine", "\ufeff---\r\nlicense: mit\r\nlanguage: [no, 3]\r\n---\r\n", {"license": "mit"}),
        ("mine", "---\nlicense: [mit\n---\n", {}),
        ("mine", "---\n- mit\n---\n", {}),
        ("mine/model", "# No metadata", {}),
        ("$(mine)", "", {}),
        ("other", "---\ntags: [hwqat]\nmodel_name: ../mine;\nbase_model: a](b)\n---\n", {}),
    ],
)
def test_a_folders_card_gives_what_it_can_and_its_name_is_safe_in_a_command(tmp_path, name, card, origin):
    (folder := tmp_path / name).mkdir(parents=True)
    (folder / "README.md").write_bytes(card.encode())
    assert read_origin(Location(str(folder)), None) == Origin(name="mine", **origin)


def test_a_publish_folder_of_the_users_own_is_not_replaced(run, tmp_path):
    (tmp_path / "run0/publish").mkdir(parents=True)
    (tmp_path / "run0/publish/mine.txt").write_text("mine")
    with pytest.raises(hwqat.UserError, match=r"would replace .*publish"):
        run("quantize")


def test_a_file_system_without_hard_links_gets_copies(run, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    made = run("quantize", "quant.init=rtn")
    assert (made.folder / "publish/model.safetensors").read_bytes() == Path(
        made.model, "model.safetensors"
    ).read_bytes()


@pytest.mark.runtimes
@pytest.mark.skipif(not shutil.which("llama-cli"), reason="llama.cpp is not on the PATH")
def test_the_commands_of_a_gguf_card_run_and_ollama_shows_the_type(run, from_hub, ollama, monkeypatch):  # noqa: F811
    made = run("quantize", f"model={from_hub}", *BUDGET, "quant.size=[70kB,80kB]")
    monkeypatch.chdir(made.folder / "publish")
    cli, server, create, chat = commands(Path("README.md").read_text())
    # A tiny model may write half a character, on which llama-cli aborts. So its one token is given.
    asking = "-p", "a", "-n", "1", "-st", "--seed", "0", "--grammar", 'root ::= "q"'
    done = subprocess.run([*cli, *asking], stdin=subprocess.DEVNULL, capture_output=True)
    assert b"q\n" in done.stdout, done.stderr
    assert done.returncode == 0
    assert server[1:] == cli[1:]
    ollama.command(*create[1:])
    ollama.ask("chat", model=chat[2], messages=[{"role": "user", "content": "a"}], options=ONE_TOKEN)
    shown = ollama.ask("show", model=chat[2])
    assert shown["details"]["quantization_level"] == made.report.sizes["0.08MB"].description.label
    assert shown["model_info"]["general.license.name"] == "acme-1"
