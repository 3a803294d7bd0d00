"""The manual's commands, run on a tiny model that stands under the default model's name."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from e2e.test_ollama import ollama  # noqa: F401
from hwqat.cli.main import main
from hwqat.sources.source import ModelSource
from hwqat.targets.registry import RUNTIMES, find_target

pytestmark = pytest.mark.harmless_patches

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A synopsis has placeholders. Other tests run the conformance check and the plugin tutorial.
ELSEWHERE = re.compile(r"\b[A-Z]{2,}\b|\bacme\b|backends check")
SHORT = ["data.max_seq_len=32", "data.max_eval_tokens=64", "report_samples=0"]
TORCHTUNE = """
model: {_component_: torchtune.models.llama3.lora_llama3_8b, lora_attn_modules: [q_proj]}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {_component_: torchtune.datasets.instruct_dataset, source: json, data_files: torchtune.json}
device: cuda
"""


def commands(page):
    """Lines of shell blocks, and commands that fill a table's cell."""
    text = page.read_text(encoding="utf-8")
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    found = re.findall(r"^(?:\.venv/bin/)?hwqat (.*)", blocks, re.MULTILINE)
    found += re.findall(r"\| `hwqat ([^`]*)` \|", text)
    return [
        shlex.split(line, comments=True) for line in found if not ELSEWHERE.search(line.partition("#")[0])
    ]


def shortened(words):
    if words[0] != "run" or words[1] == "eval":
        return words
    if words[1] == "generate":
        return [*words, "max_new_tokens=2"]
    calibration = ["quant.calibration_tokens=128"] * words[1].startswith("q")
    steps = ["train.steps=1"] * (words[1] != "quantize")
    return [*words, *SHORT, *calibration, *steps, *["--dry-run"] * ("--nproc-per-node" in words)]


@pytest.fixture
def users_files(assets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "HuggingFaceTB/SmolLM2-135M-Instruct", "meta-llama/Llama-2-7b-hf":
        shutil.copytree(assets.model, name)
    for name in "rows.jsonl", "test.jsonl":
        shutil.copy(assets.chat, name)
    shutil.copy(assets.preferences, "pairs.jsonl")
    Path("torchtune.yaml").write_text(TORCHTUNE)
    Path("torchtune.json").write_text(json.dumps([{"input": "the cat", "output": "a dog"}] * 8))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, users_files):
    first = [["run", "qat"]] if "make run" in page.read_text(encoding="utf-8") else []
    for words in first + commands(page):
        result = CliRunner().invoke(main, shortened(words))
        assert result.exit_code == 0, f"hwqat {shlex.join(words)}\n{result.output}"


@pytest.mark.runtimes
def test_the_tutorials_model_answers_in_ollama(users_files, ollama):  # noqa: F811
    page, answer = ROOT / "docs/tutorial.md", '{"n": 7}'
    create, ask = map(
        shlex.split, re.findall(r"^ollama (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    )
    for name in "rows.jsonl", "test.jsonl":
        Path(name).write_text((json.dumps({"prompt": ask[-1], "response": answer}) + "\n") * 4)
    tiny = "train.steps=40", "optimizer.lr=1e-2", "quant.init=rtn", "train.save_every=0"
    assert "100% ± 0%" in CliRunner().invoke(main, [*commands(page)[0], *tiny]).stdout
    ollama.command(*create)
    assert ollama.command(*ask).strip() == answer


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
        ]


def test_the_config_reference_is_current():
    rendered = runpy.run_path(str(ROOT / "docs/make_config.py"))["render"]()
    assert (ROOT / "docs/config.md").read_text(encoding="utf-8") == rendered, "run python docs/make_config.py"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.runtimes] * (name == "executorch")) for name in RUNTIMES]
)
def test_the_readme_lists_each_runtimes_schemes_with_its_default_first(name, assets):
    row = re.search(rf"^\| \[`{name}`\]\S+ \|(.*?)\|", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    listed, runtime = re.findall(r"`(.*?)`", row[1]), RUNTIMES[name]
    assert listed[0] == runtime.defaults["quant.scheme"]
    assert sorted(listed) == sorted(find_target(runtime.format)(ModelSource(assets.model)).trained_names())


def test_the_shell_completes_recipe_names():
    request = {"_HWQAT_COMPLETE": "bash_complete", "COMP_WORDS": "hwqat run qa", "COMP_CWORD": "2"}
    assert CliRunner().invoke(main, env=request, prog_name="hwqat").stdout.split() == [
        "plain,qat",
        "plain,qat-lora",
    ]
