"""The report page in a real browser, the matrix page and the model card."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwqat.output import charts
from hwqat.output.pages import _code, report_page
from hwqat_conformance.matrix import as_html
from hwqat_conformance.results import Column, Result, Target
from shortcuts import load_float

pytestmark = pytest.mark.no_checkpoints

MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href") and value != "data:,"]

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_page_loads_offline_with_no_error_and_shows_markup_as_text(run, tmp_path):
    (tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": MARKUP, "response": "the cat"}) + "\n") * 8)
    finished = run("qat", f"data.train={tmp_path / 'rows.jsonl'}", "data.max_seq_len=64", "report_samples=1")
    quiet = [
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = subprocess.run(
        [
            *(
                "chromium",
                "--headless",
                "--disable-gpu",
                *quiet,
                *offline,
                *["--no-sandbox"] * (os.geteuid() == 0),
            ),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--enable-logging=stderr", "--dump-dom"),
            (finished.folder / "report.html").as_uri(),
        ],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    page = Page(browser.stdout)
    assert "CONSOLE" not in browser.stderr
    assert MARKUP in page.text
    assert "script" not in page.tags
    assert page.links == []
    assert page.tags.count("svg") == 5
    assert page.text.index(f"{finished.report.quality.result.perplexity:.2f}") < page.text.index(
        "Training loss"
    )


def test_the_samples_are_what_each_model_writes(run, assets):
    finished = run("full", "report_samples=1", "optimizer.lr=1e-2")
    (sample,), tokenizer = finished.report.samples, AutoTokenizer.from_pretrained(assets.model)
    assert sample.prompt.endswith("<|start|>assistant\n")
    prompt = tokenizer(sample.prompt, return_tensors="pt").input_ids
    for folder, text in (assets.model, sample.before), (finished.model, sample.after):
        written = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=32)
        assert text == tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True)


def test_a_layers_error_is_its_distance_from_the_float_weight(run, assets):
    finished, name = run("quantize", "quant.scheme=w4a16", "quant.init=rtn"), "model.layers.1.mlp.up_proj"
    exact, rounded = (
        load_float(folder).get_submodule(name).weight for folder in (assets.model, finished.model)
    )
    (layer,) = (layer for layer in finished.report.layers if layer.name == name)
    assert layer.error == pytest.approx(((rounded - exact).norm() / exact.norm()).item(), rel=1e-4)


def test_the_model_cards_code_runs_and_its_figures_are_the_reports(run, capsys):
    finished = run("qat")
    card = (finished.folder / "model/README.md").read_text()
    assert "w4a8, group 32" in card
    assert f"| {finished.report.quality.result.kl:.4f} |" in card
    code = re.search(r"```python\n(.*)```", card, re.DOTALL)[1].replace('"."', repr(finished.model))
    exec(code.replace('time")', 'time", max_new_tokens=2)'))
    assert "Once upon a time" in capsys.readouterr().out


def test_a_name_cannot_break_out_of_the_card():
    assert _code("a`<b>\n# c") == "`` a`<b> # c ``"


def test_a_plugins_words_stay_text_in_the_matrix():
    result = Result("recipes", "recipe[qat]", "failed", MARKUP, MARKUP)
    page = Page(as_html([Column(Target(MARKUP, simulated=True), (result,))]))
    assert "script" not in page.tags
    assert f"{MARKUP} (simulated)" in page.text
    assert "The check failed" in page.text


@given(st.lists(st.floats(-1e9, 1e9).filter(lambda x: x == 0 or abs(x) > 1e-30), min_size=1, max_size=700))
def test_every_point_of_a_chart_lies_within_it(values):
    chart = charts.chart("", "", np.array(list(enumerate(values, 1))))
    assert all(0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for x, y in chart.points)
    assert 2 <= len(chart.ticks) <= 8


def test_the_page_opens_with_the_files_size_and_advises_by_what_training_gained(run):
    report = run(
        "qat", "target=llama.cpp", "quant.scheme=q4_0", "quant.init=calibrated", "objective=distill"
    ).report
    target = report.target.model_copy(update={"bytes": 7_700_000})

    def text(share):
        result = report.quality.result.model_copy(update={"kl": share * report.quality.calibrated.kl})
        quality = report.quality.model_copy(update={"result": result, "shipped": "trained"})
        return Page(report_page(report.model_copy(update={"quality": quality, "target": target}), None)).text

    assert "The model takes 7.7 MB" in text(1)
    assert "Size7.7 MB" in text(1)
    assert ("It pays more" in text(0.99), "train.steps may" in text(0.99)) == (True, False)
    assert ("It pays more" in text(0.8), "train.steps may" in text(0.8)) == (False, True)
