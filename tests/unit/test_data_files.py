"""Files as users have them, to the samples that training sees."""

import csv
import gzip
import io
import json

import datasets
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chat_families import QWEN
from hwqat import UserError
from hwqat.data import readers

ROWS = [{"prompt": f'say "{n}",\nplease', "response": f"the café {n}."} for n in range(20)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [ROWS[0], *(row.values() for row in ROWS)]
    )
    return text.getvalue()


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
        ("semicolons.csv", table(";")),
        ("named.csv", "sep=;\n" + table(";")),
        ("spaced.csv", table().replace("prompt,", "prompt, ").replace('please",', 'please", ')),
        ("twice.csv", table().replace("café 9.\n", "café 9.\nprompt,response\n")),
        ("rows.jsonl.gz", gzip.compress(JSONL.encode())),
        ("rows.csv.gz", gzip.compress(table().encode())),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("indented.json", json.dumps({"rows": ROWS}, indent=2)),
        ("array.jsonl", json.dumps(ROWS)),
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


@pytest.mark.parametrize("system", ["instruction", "input"])
def test_a_mapped_column_plays_no_second_part(read, system):
    content = jsonl([{"instruction": "a", "input": "a", "response": "b"}])
    assert read.marked("a.jsonl", content, columns={"system": system}) == "system a/ user a/ assistant [b/]"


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
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image", "value": 1}]}]}', "image"),
        ("a.jsonl", '{"messages": [{"role": "gpt", "tool_calls": [{"name": "f", "kw": 1}]}]}', "has kw"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "dpo recipe"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", JSONL.encode("cp1252"), "not UTF-8"),
        ("a.txt", "the cat".encode("utf-16"), "not UTF-8"),
        ("a.txt", "the cat".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "My data\n" + table(), "If that is a title"),
        ("a.csv", "Made by,Ann\n" + table(), "no title above them"),
        ("a.csv", "My data,\n" + table(), "If that is a title"),
        (
            "a.csv",
            'prompt,response\n"a" b,c\n',
            "line 2: ',' expected after '\"'. A cell that starts with a quote",
        ),
        (
            "a.csv",
            "prompt,response\n\"[{'role': 'user'}]\",b\n",
            "line 2: prompt looks like a list of messages",
        ),
        ("a.jsonl", '{"prompt": "a", "response": NaN}', "line 1: the column response is NaN"),
        ("a.jsonl", '{"prompt": "a", "response": Infinity}', "should be text, but is inf"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: an object has the key text more than once"),
        ("a.json", '{"prompt": {"0": "a"}, "response": {"0": "b"}}', "needs a role, but one has the keys 0"),
        ("a.jsonl", '{"prompt": "a", "response": "\\ud800"}', "surrogate"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:50], "Cannot read"),
        ("*.jsonl", None, "No file matches"),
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


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def write(path, rows):
    """As the suffix says. Parquet and CSV give each row all the columns."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(
            pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path
        )
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([row.get(name, "") for name in names] for row in rows)
            as_text = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row] for row in cells)
            csv.writer(file).writerows([names, *as_text])
    else:
        path.write_text(jsonl(rows) if path.suffix == ".jsonl" else json.dumps(rows))
    return path.name


EARLIER = [user("a"), assistant("b"), user("c")]
PAIR = "user a/ assistant b/ user c/ assistant [d/] user a/ assistant b/ user c/ assistant [e/]"
MEANINGS = {
    "completion": (
        [{"prompt": EARLIER, "completion": [assistant("d")]}],
        "user a/ assistant b/ user c/ assistant [d/]",
    ),
    "completion with a question": (
        [{"prompt": EARLIER[:2], "completion": [user("c"), assistant("d")]}],
        "user a/ assistant b/ user c/ assistant [d/]",
    ),
    "completion as text": (
        [{"prompt": json.dumps(EARLIER), "completion": json.dumps([assistant("d")])}],
        "user a/ assistant b/ user c/ assistant [d/]",
    ),
    "input": ([{"prompt": "a", "input": "b", "output": "c"}], "user a  b/ assistant [c/]"),
    "instruction": ([{"instruction": "a", "input": "b", "response": "c"}], "user a  b/ assistant [c/]"),
    "later columns": (
        [
            {"instruction": "a", "output": "b"},
            {"instruction": "c", "output": "d", "system": "s", "history": [["e", "f"]]},
        ],
        "user a/ assistant [b/] system s/ user e/ assistant [f/] user c/ assistant [d/]",
    ),
    "unpaired": (
        [
            {"prompt": "a", "completion": "b", "label": False},
            {"prompt": "a", "completion": "c", "label": True},
        ],
        "user a/ assistant [c/]",
    ),
    "segments": (
        [{"segments": [{"label": False, "text": "a "}, {"label": True, "text": "the<|end|>"}]}],
        "a[ the/]",
    ),
    "pair": ([{"prompt": EARLIER, "chosen": [assistant("d")], "rejected": [assistant("e")]}], PAIR),
    "pair of whole": ([{"chosen": [*EARLIER, assistant("d")], "rejected": [*EARLIER, assistant("e")]}], PAIR),
    "pair that repeats its prompt": (
        [{"prompt": "c", "chosen": [*EARLIER, assistant("d")], "rejected": [*EARLIER, assistant("e")]}],
        PAIR,
    ),
    "pair of sharegpt": (
        [{"conversations": EARLIER, "chosen": assistant("d"), "rejected": assistant("e")}],
        PAIR,
    ),
    "pair of openai": (
        [
            {
                "input": {"messages": EARLIER},
                "preferred_output": [assistant("d")],
                "non_preferred_output": [assistant("e")],
            }
        ],
        PAIR,
    ),
    "pair of texts": ([{"chosen": "the cat", "rejected": "the user"}], "the[ cat/]the[ user/]"),
}


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("case", MEANINGS)
def test_a_row_means_the_same_in_each_kind_of_file(read, tmp_path, case, suffix):
    rows, expected = MEANINGS[case]
    assert read.marked(write(tmp_path / f"a{suffix}", rows), pairs=case.startswith("pair")) == expected
    assert not [note for note in read.plan.notes if "Unused" in note]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "saved"])
def test_tools_of_different_shapes_get_no_keys_from_each_other(read, tmp_path, name):
    def row(key):
        function = {"name": "f", "parameters": {"properties": {key: {"type": "string"}}}}
        answer = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {key: "x"}}}]}
        return {"messages": [user("a"), answer], "tools": [{"function": function}]}

    read.tokenizer.chat_template, rows = QWEN, [row("port"), row("day")]
    if name == "saved":
        datasets.Dataset(pyarrow.Table.from_pylist(rows)).save_to_disk(tmp_path / name)
    else:
        write(tmp_path / name, rows)
    expected = [
        read.tokenizer.apply_chat_template(one["messages"], tools=one["tools"])["input_ids"] for one in rows
    ]
    assert [ids for ids, _, _ in read(name)] == expected


def test_a_column_that_is_not_used_is_named_even_if_only_a_later_row_has_it(read):
    more = {"Images": ["c.png"], "tools": "saw", "parallel_tool_calls": False, "blank": None}
    read("a.jsonl", JSONL + jsonl([ROWS[0] | more]))
    (note,) = read.plan.notes
    assert note.endswith("a.jsonl: images, tools, parallel_tool_calls.")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 1, 0]}, [([5, 6, 7, 8], [7])]),
        ({"attention_mask": [0, 1, 1, 0]}, [([6, 7, 8], [7])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [6]), ([7, 8], [8])]),
        ({"position_ids": [0, 1, 0, 1]}, [([5, 6], [6]), ([7, 8], [8])]),
    ],
)
def test_the_masks_and_boundaries_of_tokenized_rows_are_kept(read, columns, expected):
    samples = read("a.jsonl", jsonl([{"input_ids": [5, 6, 7, 8]} | columns]))
    assert [(ids, [label for label in labels if label >= 0]) for ids, labels, _ in samples] == expected


CELLS = st.text('ab é,;|"\t\n{[', max_size=8).map("x{}y".format)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(",;\t|"))
def test_any_cells_that_the_csv_module_writes_are_read_back(tmp_path, cells, delimiter):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "response"), *cells])
    (part,) = readers.DataSource.parse(str(tmp_path / "a.csv")).parts("train", print)
    assert [tuple(row.values.values()) for row in part.rows()] == cells


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(read):
    assert read.marked("a.tsv", 'prompt\tresponse\n"a" b\t"c"\n') == 'user "a" b/ assistant ["c"/]'


def test_a_separator_within_a_quoted_name_is_text(read):
    assert read.marked("a.csv", 'prompt;response;"notes, more"\na;b;c\n') == "user a/ assistant [b/]"


def test_a_quote_that_may_have_swallowed_rows_of_a_tsv_is_named(read):
    read("a.tsv", 'prompt\tresponse\na\t"b\nc\td\ne\tsize 5"\n')
    assert any("line 4: a quoted cell" in note for note in read.plan.notes)


def test_each_file_under_a_folder_is_read_once(read, tmp_path):
    read("all/__2024/a.jsonl", '{"text": "the cat"}')
    (tmp_path / "all/again").symlink_to(tmp_path / "all")
    (tmp_path / "all/state.json").write_text('{"text": "a dog"}')
    assert read.marked("all") == read.marked("all/__2024/a.jsonl all/state.json")


def test_a_folder_is_measured_on_its_validation_split_or_a_note_says_what_else(read, tmp_path):
    for split, count in ("train", 3), ("validation", 2), ("test", 1):
        read(f"all/{split}.jsonl", jsonl([{"text": split}] * count))
        read("all", eval=str(tmp_path / "all"))
        assert len(read.splits.held_out) == count
        assert any("the same row as data.train" in note for note in read.plan.notes) == (split == "train")


def test_a_folder_or_a_pattern_gives_each_file_as_it_is_alone(read, tmp_path):
    files = {
        "all/codes.csv": "prompt,response\na,02134\n",
        "all/more/text.jsonl": '{"text": "the cat"}',
        "all/notes.md": "the cat\nmy sister\n",
        "all/training-tips.jsonl": JSONL,
    }
    alone = [read(name, content) for name, content in files.items()]
    for name in "README.md", "photo.png", "empty.jsonl":
        (tmp_path / "all" / name).touch()
    assert read("all") == read("all/**") == [sample for samples in alone for sample in samples]
    assert all(
        name in " ".join(read.plan.notes) for name in ("README.md", "photo.png", "empty.jsonl", "notes.md")
    )
    assert read("all/**/*.jsonl:train[:3]") == alone[1] + alone[3][:2]


def test_a_split_word_within_a_name_keeps_no_other_file_out(read):
    alone = [
        read(f"all/{name}.jsonl", jsonl([row]))
        for name, row in zip(("may", "training-tips"), ROWS, strict=False)
    ]
    read("all/dev-notes.jsonl", JSONL)
    assert read("all") == alone[0] + alone[1]
    assert "dev-notes.jsonl" in read.plan.notes[0]


@pytest.mark.parametrize("card", [False, True])
@pytest.mark.parametrize("name", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/0.jsonl"])
def test_a_folder_with_splits_keeps_them_apart_and_says_so(read, tmp_path, name, card):
    train = read(f"hub/{name.format('train')}", jsonl(ROWS[:3]))
    test = read(f"hub/{name.format('test')}", jsonl(ROWS[3:5]))
    if card:  # which says otherwise than the names do
        files = [{"split": a, "path": name.format(b)} for a, b in (("train", "test"), ("test", "train"))]
        configs = json.dumps([{"config_name": "default", "data_files": files}])
        (tmp_path / "hub/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
        train, test = test, train
    assert read("hub", eval=str(tmp_path / "hub")) == train
    assert [sample.table.tolist() for sample in read.splits.held_out] == test
    assert name.format("train" if card else "test") in read.plan.notes[0]
