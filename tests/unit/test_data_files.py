"""Files as users have them, to the samples that training sees."""

import csv
import io
import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwqat import UserError
from hwqat.config.schema import TrainData
from hwqat.data import readers
from hwqat.data.batches import Order
from hwqat.data.samples import Corpus, Sample, pack
from hwqat.data.splits import read_splits
from hwqat.data.tokenizing import Tokenizing
from hwqat.models.source import ModelSource
from hwqat.output.report import PlanRecord
from hwqat.plan_log import PlanLog

ROWS = [{"prompt": f'say "{n}",\nplease', "response": f"the café {n}."} for n in range(20)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [ROWS[0], *(row.values() for row in ROWS)]
    )
    return text.getvalue()


@pytest.fixture
def read(assets, tmp_path):
    source = ModelSource(assets.model)

    def read(name, content=None, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        names = [str(tmp_path / one) for one in name.split()]
        config, log = TrainData(**{"train": names, "eval": assets.text} | settings), PlanLog()
        read.splits = read_splits(config, Tokenizing(config, source.tokenizer, 320, 256, log, False), log)
        read.plan = PlanRecord.model_validate(log.for_report())
        return [sample.table.tolist() for sample in read.splits.train]

    read.tokenizer = source.tokenizer
    return read


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


def chat(role, content, roles):
    return [[{role: r, content: text} for r, text in zip(roles, row.values(), strict=True)] for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n \r\n")),
        ("case.JSONL", JSONL.replace('"prompt"', '"Prompt "').replace('"response"', '"RESPONSE"')),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("lines.json", JSONL),
        ("plain.csv", table()),
        ("excel.csv", "\ufeff" + table().replace("\n", "\r\n") + ",\r\n\r\n"),
        ("tabs.tsv", table("\t")),
        ("openai.jsonl", jsonl({"messages": m} for m in chat("role", "content", ["user", "assistant"]))),
        ("sharegpt.jsonl", jsonl({"conversations": m} for m in chat("from", "value", ["human", "gpt"]))),
        (
            "alpaca.jsonl",
            jsonl({"instruction": r["prompt"], "input": "", "output": r["response"]} for r in ROWS),
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_another_spelling_gives_the_clean_files_samples(read, name, content):
    assert read(name, content) == read("clean.jsonl", JSONL)


def test_parquet_data_set_folders_and_splits_give_the_same_rows(read, tmp_path):
    clean, data = read("clean.jsonl", JSONL), datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "hub/train.parquet")
    datasets.DatasetDict(train=data).save_to_disk(tmp_path / "saved")
    for name in "hub/train.parquet", "hub", "saved", "clean.jsonl":
        assert read(name) == clean
        assert read(f"{name}:train[:95%]") == clean[:19]
        assert read(f"{name}:train[95%:] clean.jsonl") == clean[19:] + clean


def test_a_hub_name_is_split_into_its_parts():
    assert readers.DataSource.parse("no-such-owner/data:main:train[:95%]") == readers.DataSource(
        "no-such-owner/data", "main", "train[:95%]"
    )


def test_columns_can_be_mapped(read):
    content = JSONL.replace('"prompt"', '"Question"').replace('"response"', '"answer"')
    mapped = read("mine.jsonl", content, columns={"prompt": "question", "response": "Answer"})
    assert mapped == read("clean.jsonl", JSONL)
    with pytest.raises(UserError, match=r"data\.columns\.system=sys"):
        read("clean.jsonl", columns={"system": "sys"})


def test_a_system_message_templates_and_alpacas_wording_reach_the_tokens(read):
    content = jsonl([{"instruction": "add", "input": "1 {x}", "output": "2", "system": "old"}])
    ((ids, _, _),) = read(
        "a.jsonl", content, system="new", alpaca_prompt=True, templates={"assistant": "= {content}!"}
    )
    text = read.tokenizer.decode(ids)
    assert text.startswith("<|start|>system\nnew<|end|>\n<|start|>user\nBelow is an instruction")
    assert text.endswith(
        "add\n\n### Input:\n1 {x}\n\n### Response:\n<|end|>\n<|start|>assistant\n= 2!<|end|>\n"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "There is no data file"),
        ("a.jsonl", "\n", "a.jsonl is empty"),
        ("a.jsonl", JSONL + "{oops", "a.jsonl, line 21: not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "x"}', "line 21: the column response is missing"),
        ("a.jsonl", '{"q": 1, "a": 2}', "has the columns q, a"),
        ("a.jsonl", '{"input_ids": [1, 999]}', "line 1: the token id 999"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "1 labels for 2"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": ""}]}', "the role robot"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "hi"}]}', "anything to learn"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "dpo recipe"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", JSONL.encode("cp1252"), "not UTF-8"),
        ("a.txt", "the cat".encode("utf-16"), "not UTF-8"),
        ("a.txt", "the cat".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", table(";"), "';' as its separator"),
        ("a.csv", "prompt,response\na,b\na,b,c\n", "line 3: 3 cells under 2"),
        ("a.csv", "prompt,Prompt,response\na,b,c\n", "more than one column is named prompt"),
        ("a.parquet", "text", "as Parquet"),
        ("a.xlsx", "text", "Cannot tell what"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_file_is_named_with_the_cause(read, name, content, message):
    with pytest.raises(UserError) as raised:
        read(name, content)
    assert message in str(raised.value)


def test_text_is_one_stream_in_full_blocks_however_it_is_read(read, monkeypatch):
    text = "the cat sees\n\n  my sister. " * 40
    ids = read.tokenizer(text)["input_ids"]
    monkeypatch.setattr(readers, "TEXT_CHUNK", 50)
    blocks = [table[0] for table in read("a.txt", "\ufeff" + text.replace("\n", "\r\n"), max_seq_len=7)]
    assert blocks == [ids[i : i + 7] for i in range(0, len(ids) - 6, 7)]


def test_a_cut_answer_keeps_its_labels_and_a_lost_one_is_counted(read):
    rows = [{"prompt": "the", "response": "the cat " * 30}, {"prompt": "the cat " * 30, "response": "no"}]
    ((ids, labels, _),) = read("a.jsonl", jsonl(rows), max_seq_len=24)
    assert len(ids) == 24
    assert labels[-8:] == ids[-8:]
    assert "1 were cut to 24 tokens and 1 dropped" in read.plan.notes[-1]


def test_the_plan_shows_a_sample_with_its_supervised_tokens_marked(read):
    read("a.jsonl", JSONL)
    assert read.plan.decisions["sample"].endswith("assistant\\n⟦the café 0.<|end|>⟧\\n")


def test_held_out_rows_are_not_trained_on(read):
    trained = read("a.jsonl", JSONL, eval=None)
    held_out = [sample.table.tolist() for sample in read.splits.held_out]
    assert len(held_out) == 2
    assert sorted(trained + held_out) == sorted(read("a.jsonl"))


@given(st.lists(st.integers(1, 20), max_size=150))
def test_packing_keeps_every_sample_whole_and_no_label_crosses(lengths):
    samples = [Sample.of([n] * length) for n, length in enumerate(lengths)]
    rows = list(pack(samples, 20))
    parts = sorted((part for row in rows for part in row.parts()), key=lambda part: part.table[0, 0])
    assert [part.table.tolist() for part in parts] == [sample.table.tolist() for sample in samples]
    assert all(len(row) <= 20 for row in rows)
    assert all(part.table[1, 0] == -100 for part in parts)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 3))
def test_each_epoch_has_every_row_once(count, size, epoch):
    order = Order(Corpus(Sample.of([n, n]) for n in range(count)), size, seed=0, shuffle=True)
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    assert sorted(row.table[0, 0] for step in steps for row in order.rows(step)) == list(range(count))
