"""What a report says of a task's score, and when two answers are the same."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwqat.evaluation.exact_match import are_equal, may_become
from hwqat.output import advice
from hwqat.output.falls import falls
from hwqat.output.report import Layer, Quality, Results, Score
from hwqat.pipeline.task_scores import change_of_answers, changes_of_tasks

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def close_model(changes, size=72_000_000):
    """A report whose KL alone would be good enough to ship."""
    source, result = (
        Score(perplexity=2, kl=0, bytes=269_000_000),
        Score(perplexity=2, kl=0.01, top1=1, bytes=size),
    )
    return Results(
        quality=Quality(data="rows", tokens=4096, float=source, result=result, recovered=0.9),
        changes=list(changes),
        quantized_share=1,
        layers=[Layer(name="all", scheme="q4_0", parameters=134_500_000, bytes=size)],
    )


def answers(kept, lost, gained):
    return list(
        change_of_answers(
            [True] * (kept + lost) + [False] * gained, [True] * kept + [False] * lost + [True] * gained
        )
    )


@given(st.integers(0, 200), st.integers(1, 200), st.integers(0, 200))
def test_a_score_that_fell_by_a_fifth_is_never_called_ready(kept, lost, gained):
    words = advice.in_plain_words(close_model(answers(kept, lost, gained)))
    if kept + gained <= 0.8 * (kept + lost):
        assert "close enough to ship" not in words
    if gained >= lost:
        assert "close enough to ship" in words


@pytest.mark.parametrize(
    ("counts", "is_beyond_noise"), [((21, 5, 0), True), ((4, 1, 0), False), ((960, 9, 0), True)]
)
def test_a_fall_overrules_a_good_kl_and_the_advice_names_a_size(counts, is_beyond_noise):
    report = close_model(changes := answers(*counts))
    assert bool(falls(changes)) == is_beyond_noise
    assert ("not ready" if is_beyond_noise else "may be noise") in advice.in_plain_words(report)
    assert "quant.size=80.4MB" in advice.next_steps(report)[0]  # 72 MB, and half a bit for each weight


def test_lm_evals_shares_count_and_its_other_metrics_do_not():
    before = {
        "a": {"acc": 0.8, "acc_stderr": 0.03, "perplexity": 9},
        "b": {"exact_match,strict": 0.5, "exact_match_stderr,strict": 0.04},
    }
    after = {
        "a": {"acc": 0.6, "acc_stderr": 0.04, "perplexity": 2},
        "b": {"exact_match,strict": 0.48, "exact_match_stderr,strict": 0.03},
    }
    changes = list(changes_of_tasks(before, after))
    assert [(one.name, one.error) for one in changes] == [("a acc", 0.05), ("b exact_match,strict", 0.05)]
    assert falls(changes) == [
        "The a acc fell from 80% to 60%, which is beyond noise. Do not ship this model."
    ]


def test_of_several_sizes_the_smallest_that_keeps_its_score_is_named():
    sizes = {
        "72MB": close_model(answers(70, 20, 0)),
        "85MB": close_model(answers(89, 1, 1)),
        "99MB": close_model(answers(90, 0, 0)),
    }
    assert advice.which_size(sizes).startswith("85MB is the smallest")
    assert "Try quant.size=80.4MB" in advice.which_size({"72MB": sizes["72MB"]})


@given(st.lists(values, max_size=3), st.lists(values, max_size=3))
def test_json_is_equal_by_its_value_and_never_given_up_too_soon(one, other):
    expected, same = json.dumps(one), json.dumps(one, indent=2, sort_keys=True, ensure_ascii=False)
    assert are_equal(same, expected)
    assert all(may_become(same[:end], expected) for end in range(len(same)))
    assert are_equal(json.dumps(other), expected) == (
        json.dumps(other, sort_keys=True) == json.dumps(one, sort_keys=True)
    )


@pytest.mark.parametrize("answer", ["[" * 100_000, "[1e99999999999999999999]", "", "1"])
def test_an_answer_that_is_no_json_is_only_wrong(answer):
    assert not are_equal(answer, "[1]")


def test_a_plain_answer_is_given_up_at_its_first_wrong_letter():
    assert [may_become(one, "Hué") for one in ("", "Hu", "Hu\ufffd", "Ha", "Hué!")] == [True] * 3 + [
        False
    ] * 2
