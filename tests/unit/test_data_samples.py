"""From rows to samples: cutting them to length, showing one in the plan, and holding some out."""

import pytest

from hwqat.data import readers
from unit.test_data_files import JSONL, jsonl


@pytest.mark.parametrize("columns", [("text",), ("prompt", "response")])
@pytest.mark.parametrize("unit", ["the cat sees é. ", "user"])
def test_only_the_start_of_a_huge_row_is_tokenized(read, monkeypatch, columns, unit):
    text, sizes, own = unit * 200_000, [], type(read.tokenizer).__call__

    def counted(self, text, **options):
        sizes.append(len(text))
        return own(self, text, **options)

    def row(text):
        return jsonl([dict(zip(columns[::-1], (text, "a"), strict=False))])

    expected = read("short.jsonl", row(text[:2000]), max_seq_len=64)
    monkeypatch.setattr(type(read.tokenizer), "__call__", counted)
    assert read("huge.jsonl", row(text), max_seq_len=64) == expected
    assert sum(sizes) < len(text) / 20
    assert "1 were cut to 64 tokens" in read.plan.notes[-1]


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
