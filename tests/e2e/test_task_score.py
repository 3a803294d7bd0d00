"""`exact_match`, `tasks`, and the verdict that follows from them."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import hwqat
from e2e.test_pages import Page
from hwqat.cli.main import main
from hwqat.cli.summary import print_summary
from hwqat.evaluation.exact_match import Grader
from hwqat.evaluation.tasks import PlannedTasks
from hwqat.plan_log import PlanLog
from hwqat.recipe import EvalData, ModelSource, RunContext, TaskConfig, TextGenerator
from hwqat.testing import make_model
from hwqat.testing.text import SUBJECTS, VERBS
from shortcuts import load_for_inference, on_cpu

pytestmark = pytest.mark.no_checkpoints

ALL_ROWS = "data.max_eval_tokens=null"
PAIRS = list(product(enumerate(SUBJECTS), enumerate(VERBS)))


def write_rows(path, answer):
    rows = [{"prompt": f"{who} {does}", "response": answer(a, b)} for (a, who), (b, does) in PAIRS]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def learnt(assets, tmp_path_factory):
    """A run that has learnt to tell a prompt's subject and verb in JSON, and its rows."""
    folder = tmp_path_factory.mktemp("learnt")
    rows = write_rows(folder / "rows.jsonl", lambda a, b: f'{{"a":{a},"b":{b}}}')
    config = assets.training(str(rows)) | {"data.eval": rows, "output_dir": folder / "run"}
    settings = "train.steps=60", "train.batch_size=20", "optimizer.lr=1e-2", "train.save_every=0", ALL_ROWS
    return hwqat.run("full", "cpu", config, overrides=settings), rows


def greedy_answers(folder, rows):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in map(json.loads, rows.read_text().splitlines()):
        chat = [{"role": "user", "content": row["prompt"]}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            ids = model.generate(**given, max_new_tokens=37)[0, given.input_ids.shape[1] :]
        yield row, tokenizer.decode(ids).removesuffix("<|end|>").strip()


def test_a_run_that_learns_leads_with_the_tasks_score_and_not_with_a_kl(learnt, capsys):
    report, _ = learnt
    quality, page = report.quality, Page(Path(report.model).with_name("report.html").read_text()).text
    assert (quality.answers, quality.float.exact_match, quality.result.exact_match) == (20, 0, 1)
    print_summary(report)
    printed = capsys.readouterr().out
    assert printed.split()[:4] == ["size", "exact", "match", "perplexity"]
    assert page.index("gives 100% ± 0% of the 20") < page.index("The model takes")
    assert "KL" not in printed + page


def test_a_fall_is_measured_as_transformers_finds_it_and_is_shown_and_warned_of(learnt, run, capsys):
    source, rows = learnt[0].model, learnt[1]
    made = run(
        "quantize", f"model={source}", f"data.eval={rows}", "quant.scheme=w2a16", "quant.init=rtn", ALL_ROWS
    )
    wrong = [(row, answer) for row, answer in greedy_answers(made.model, rows) if answer != row["response"]]
    result, share = made.report.quality.result, 1 - len(wrong) / 20
    assert share < 0.8
    assert (result.exact_match, result.exact_match_error) == pytest.approx(
        (share, (share * (1 - share) / 20) ** 0.5)
    )
    assert [(one.expected, one.answer) for one in made.report.mistakes] == [
        (row["response"], answer) for row, answer in wrong[:5]
    ]
    page = Page((made.folder / "report.html").read_text()).text
    assert wrong[0][1] in page
    print_summary(made.report)
    for text in page, capsys.readouterr().out:
        assert f"fell from 100% to {share:.0%}, which is beyond noise" in text
        assert "Try quant.size=" in text
    assert "does its task worse than the source" in (made.folder / "publish/README.md").read_text()


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        (lambda a, b: f'{{"b": {b}.0, "a": {a}}}', 1),
        (lambda a, b: f'{{"a":{a},"b":{b if a else 7}}}', 0.8),
        (lambda a, b: json.dumps({"a": a, "b": b == 1 or b}), 0.75),
        (lambda a, b: f'{{"a":{a},"b":{b}}} and more', 0),
        (lambda a, b: f'{{"a":{a},"b":', 0),
    ],
    ids=["laid out otherwise", "another value", "true is not 1", "longer", "shorter"],
)
def test_json_answers_compare_as_values(learnt, run, tmp_path, answer, share):
    rows = write_rows(tmp_path / "rows.jsonl", answer)
    found = run("eval", f"model={learnt[0].model}", f"data.eval={rows}", ALL_ROWS, "data.max_seq_len=64")
    assert (found.report.quality.answers, found.report.quality.result.exact_match) == (20, share)


def test_only_whole_last_answers_count_and_only_so_many(run, assets, tmp_path):
    def answers(*settings):
        return run("eval", *settings).report.quality.answers

    chance, turns = random.Random(0), [("user", "a dog"), ("assistant", "sees")] * 2
    chats = [[*turns[:3], ("assistant", "sees " * chance.choice([1, 50]))] for _ in range(12)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert answers(f"data.eval={path}", ALL_ROWS) == sum(len(chat[-1][1]) < 10 for chat in chats)
    assert answers(f"data.eval={path}", "data.max_eval_tokens=1") == 1
    assert answers(f"data.eval={assets.text}") is None


def test_tasks_score_the_source_and_the_result_as_eval_and_compare_do(learnt, run, own_task, tmp_path):
    tasks, (report, rows) = own_task("the cat sees a dog."), learnt
    made = run(
        "quantize", f"model={report.model}", f"data.eval={rows}", "quant.init=rtn", f"tasks={tasks}", ALL_ROWS
    )
    assert made.report.tasks == run("eval", f"model={made.model}", f"tasks={tasks}").report.tasks
    assert made.report.tasks != made.report.float_tasks
    words = [report.model, made.model, "--data", rows, "--tasks", tasks, "--json", tmp_path / "found.json"]
    printed = CliRunner().invoke(main, ["compare", *map(str, words), "--device", "cpu"]).stdout
    source, result = json.loads((tmp_path / "found.json").read_text())["models"]
    assert (source["tasks"], result["tasks"]) == (made.report.float_tasks, made.report.tasks)
    assert result["exact_match"]["value"] == made.report.quality.result.exact_match
    for text in (
        printed,
        (made.folder / "report.html").read_text(),
        (made.folder / "publish/README.md").read_text(),
    ):
        assert f"{made.report.tasks['mine']['byte_perplexity']:.4f}" in text


@pytest.mark.parametrize("setting", ["limit=3", "chat=true"])
def test_a_setting_for_tasks_is_refused_without_any(run, setting):
    with pytest.raises(hwqat.UserError, match="without tasks"):
        run("quantize", setting, dry_run=True)


def test_an_answer_about_an_image_is_written_to_its_end(tmp_path):
    source = ModelSource(folder := make_model(tmp_path / "model", "idefics3"))
    Image.new("RGB", (32, 32), "red").save(tmp_path / "a.png")
    row = {"prompt": "the cat", "response": "sees", "images": "a.png"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    context = RunContext("eval", on_cpu(), PlanLog())
    rows = context.open_data(EvalData(eval=str(tmp_path / "rows.jsonl")), source).questions
    (found,) = Grader(source, rows).mistakes(context.load_model(source), [0])
    prompt, images = TextGenerator.image_prompt(
        source, [{"role": "user", "content": "the cat"}], [str(tmp_path / "a.png")]
    )
    room = int(1.5 * rows[0].supervised) + 16
    written = AutoModelForImageTextToText.from_pretrained(folder).generate(
        torch.tensor([prompt]), max_new_tokens=room, **images
    )
    assert found.answer == source.tokenizer.decode(written[0, len(prompt) :]).strip()


def test_every_rank_gets_lm_evals_scores(assets, own_task, monkeypatch):
    source, config = ModelSource(assets.model), TaskConfig(tasks=[str(own_task("the cat"))])
    tasks, model = PlannedTasks.of(config, source, PlanLog()), load_for_inference(assets.model)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert tasks.run(model, source.tokenizer)["mine"]["byte_perplexity"] > 1
