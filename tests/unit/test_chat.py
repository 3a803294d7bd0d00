"""Exactly the assistant's turns are learnt, under templates that do not mark them."""

from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hwqat.data.chat import PLAIN_TEMPLATE, tokenize_chat
from hwqat.data.rows import BadRow
from hwqat.testing import TEMPLATE

TRIMMING = TEMPLATE.replace("message.content", "message.content | trim")
# Renders a prefix of a conversation otherwise than the whole, as reasoning models' templates do.
THINKING = TEMPLATE.replace("message.content", "('<think></think>\n' if loop.last else '') + message.content")
SPACED = "{% for m in messages %}{{ '[' + m.role + ']\n' + m.content + ' <|end|>' }}{% endfor %}"
WORDS = st.lists(st.sampled_from(["the", "cat", "assistant", "user", "é", "猫"]), min_size=1, max_size=4).map(
    " ".join
)


@pytest.fixture(scope="module")
def learnt(assets):
    tokenizer = AutoTokenizer.from_pretrained(assets.model)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id

    def learnt(template, turns):
        tokenizer.chat_template = template
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        labels = tokenize_chat(tokenizer, messages, list(range(1, len(turns), 2))).table[1].tolist()
        return [
            tokenizer.decode(list(run)) for on, run in groupby(labels, key=lambda label: label >= 0) if on
        ]

    return learnt


@pytest.mark.parametrize(
    ("template", "ending"),
    [(TEMPLATE, ""), (TRIMMING, ""), (THINKING, ""), (PLAIN_TEMPLATE, ""), (SPACED, " ")],
    ids=["chatml", "trimming", "thinking", "plain", "spaced"],
)
@given(st.lists(WORDS, min_size=2, max_size=6))
def test_each_answer_is_learnt_with_its_terminator(learnt, template, ending, turns):
    assert learnt(template, turns) == [f"{answer}{ending}<|end|>" for answer in turns[1::2]]


def test_a_trimmed_answer_is_learnt_as_it_is_rendered(learnt):
    assert learnt(TRIMMING, ["a", "  the cat\n"]) == ["the cat<|end|>"]


def test_a_template_with_no_terminator_still_teaches_stopping(learnt):
    template = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}"
    assert learnt(template, ["a", "the cat"]) == ["the cat<|end|>"]


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ raise_exception('no') }}"])
def test_a_template_that_loses_the_answer_is_an_error(learnt, template):
    with pytest.raises(BadRow, match="chat template"):
        learnt(template, ["a", "b"])
