"""The tokens are the template's, and exactly those that the model writes are learnt."""

import json
import re
from itertools import groupby
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from chat_families import FAMILIES, GLM, HARMONY, LLAMA, QWEN
from hwqat import UserError
from hwqat.config.schema import TrainData
from hwqat.data.chat import PLAIN_TEMPLATE
from hwqat.data.readers import DataSource
from hwqat.data.tokenizing import Tokenizing
from hwqat.plan_log import PlanLog
from hwqat.testing import TEMPLATE

TRIMMING = TEMPLATE.replace("message.content", "message.content | trim")
SPACED = "{% for m in messages %}{{ '[' + m.role + ']\n' + m.content + ' <|end|>' }}{% endfor %}"
NO_SYSTEM = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + TEMPLATE
WORDS = st.lists(
    st.sampled_from(["the", "cat", "assistant", "user", "tide", "é", "猫", '"', "4"]), min_size=1, max_size=4
).map(" ".join)
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


def alternating(texts):
    return [(user, assistant)[i % 2](text) for i, text in enumerate(texts)]


CALLING = [user("a"), assistant(None, tool_calls=[call({"port": "Dover"})]), {"role": "tool", "content": "4"}]


@pytest.fixture(scope="module")
def tokenizer(assets):
    tokenizer = AutoTokenizer.from_pretrained(assets.model)
    tags = re.findall(r"<\|[\w/]+\|>|</?think>|</?tool_call>|\[/?[A-Z]+\]", "".join(FAMILIES.values()))
    tokenizer.add_tokens(sorted({*tags, "<|user|>", "<|tool|>", "<|system|>"}), special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def read(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "rows.jsonl"

    def read(template, messages, config=None, **columns):
        tokenizer.chat_template = template
        path.write_text(json.dumps({"messages": messages, **columns}))
        log = PlanLog()
        tokenizing = Tokenizing(TrainData(**config or {}), tokenizer, len(tokenizer), None, log, False)
        (sample,) = tokenizing.samples(DataSource.parse(str(path)), "train")
        ids, labels, _ = sample.table.tolist()
        runs = groupby(labels, key=lambda label: label >= 0)
        return SimpleNamespace(
            ids=ids,
            mask=[int(label >= 0) for label in labels],
            text=tokenizer.decode(ids),
            learnt=[tokenizer.decode(list(run)) for on, run in runs if on],
            notes="\n".join(log.for_report()["notes"]),
            tokenizing=tokenizing,
        )

    return read


@st.composite
def conversations(draw):
    def answer(**more):
        return assistant(draw(WORDS), **more) | draw(st.fixed_dictionaries({}, optional={"thinking": WORDS}))

    messages = [{"role": "system", "content": draw(WORDS)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(WORDS)))
        for count in draw(st.lists(st.integers(1, 2), max_size=2)):
            calls = [call({"port": draw(WORDS)}) for _ in range(count)]
            messages.append(answer(tool_calls=calls) | ({"content": None} if draw(st.booleans()) else {}))
            results = [draw(WORDS | st.just("")) for _ in calls]
            messages += [{"role": "tool", "content": one, "tool_call_id": draw(WORDS)} for one in results]
        messages.append(answer())
    return messages


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=20)
@given(conversations())
def test_tokens_and_labels_are_those_that_transformers_takes_from_marks(read, tokenizer, family, messages):
    ours = read(FAMILIES[family], messages, tools=TOOLS)
    theirs = tokenizer.apply_chat_template(messages, tools=TOOLS, return_assistant_tokens_mask=True)
    assert ours.ids == theirs["input_ids"]
    assert ours.mask == theirs["assistant_masks"]


@pytest.mark.parametrize(
    ("template", "ending"),
    [(TEMPLATE, ""), (TRIMMING, ""), (PLAIN_TEMPLATE, ""), (SPACED, " ")],
    ids=["chatml", "trimming", "plain", "spaced"],
)
@settings(max_examples=20)
@given(st.lists(WORDS, min_size=2, max_size=6))
def test_each_answer_is_learnt_with_its_terminator(read, template, ending, turns):
    result = read(template, alternating(turns))
    assert result.learnt == [f"{answer}{ending}<|end|>" for answer in turns[1::2]]
    assert not result.notes


def test_the_learnt_span_starts_where_the_generation_prompt_ends(read):
    empty = "<think></think>\n"
    template = TEMPLATE.replace("message.content", f"('{empty}' if loop.last and loop.index > 1 else '') + X")
    template = template.replace("X", "message.content")
    assert read(template, alternating("abcd")).learnt == ["b<|end|>", f"{empty}d<|end|>"]
    template += "{{ '" + empty + "' if add_generation_prompt and thinks is false }}"
    result = read(template, alternating("ab"), chat_template_kwargs={"thinks": False, "effort": "low"})
    assert result.learnt == ["b<|end|>"]
    assert re.findall(r"chat_template_kwargs\.(\w+)", result.notes) == ["effort"]


def test_an_answer_that_begins_as_the_generation_prompts_tag_does_is_learnt_whole(read):
    template = TEMPLATE + "{{ '<think>' if add_generation_prompt }}"
    assert read(template, alternating(["a", "<table>", "b", "<think>c"])).learnt == [
        "<table><|end|>",
        "c<|end|>",
    ]


def test_a_turn_that_the_next_ones_token_ends_learns_that_token(read):
    result = read(GLM, [*CALLING, assistant("b"), user("c"), assistant("d")])
    assert result.learnt == ["\n<tool_call>tide</tool_call><|tool|>", "\nb<|user|>", "\nd<|end|>"]


def test_answers_in_a_row_and_a_greeting_are_each_learnt(read):
    messages = [assistant("a"), user(""), assistant("b"), assistant("c")]
    assert read(TEMPLATE, messages).learnt == ["a<|end|>", "b<|end|>", "c<|end|>"]


def test_a_template_that_depends_on_a_texts_length_still_gets_its_labels(read):
    template = TEMPLATE.replace("message.role + '\n'", "message.role + '\n' + PAD")
    template = template.replace("PAD", "'-' * (message.content | length) * (message.role == 'user')")
    assert read(template, alternating(["the", "cat", "a", "b"])).learnt == ["cat<|end|>", "b<|end|>"]


def test_a_template_with_no_terminator_still_teaches_stopping(read):
    template = "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}"
    assert read(template, alternating(["a", "the cat"])).learnt == ["the cat<|end|>"]


@pytest.mark.parametrize(
    ("template", "ends"), [(LLAMA, {"<|eom_id|>", "<|eot_id|>"}), (HARMONY, {"<|call|>", "<|return|>"})]
)
def test_the_tokens_that_end_answers_are_collected(read, tokenizer, template, ends):
    result = read(template, [*CALLING, assistant("b"), user("c"), assistant("d")], {"train_on_input": True})
    assert set(tokenizer.convert_ids_to_tokens(result.tokenizing.turn_ends)) == ends


@pytest.mark.parametrize("arguments", [{"port": "Dover"}, '{"port": "Dover"}'], ids=["object", "text"])
@pytest.mark.parametrize("wanted", ["arguments | tojson", "arguments + ''", "arguments"])
def test_arguments_are_encoded_once_whichever_form_the_template_takes(read, arguments, wanted):
    template = QWEN.replace("c.function | tojson", f"c.function.name }}}}{{{{ c.function.{wanted}")
    result = read(template, [user("a"), assistant(None, tool_calls=[call(arguments)])])
    assert result.learnt == ['<tool_call>tide{"port": "Dover"}</tool_call><|im_end|>']


@pytest.mark.parametrize("key", ["args", "input", "parameters"])
def test_a_calls_arguments_may_have_another_name(read, key):
    other = assistant(None, tool_calls=[{"name": "tide", key: {"port": "Dover"}}])
    assert read(QWEN, [CALLING[0], other]).ids == read(QWEN, CALLING[:2]).ids


def test_any_error_of_a_template_names_the_row(read):
    with pytest.raises(UserError, match=r"line 1.*division"):
        read("{{ 1 / 0 }}", alternating("ab"))


def test_older_spellings_of_tools_give_the_same_sample(read):
    function, schema = CALLING[1]["tool_calls"][0]["function"], TOOLS[0]["function"]
    expected = read(QWEN, CALLING, tools=TOOLS)
    assert json.dumps(TOOLS) in expected.text
    sharegpt = zip(["human", "function_call", "observation"], ["a", json.dumps(function), "4"], strict=True)
    openai = [user("a"), assistant(None, function_call=function), {"role": "function", "content": "4"}]
    for result in (
        read(QWEN, [{"from": role, "value": text} for role, text in sharegpt], tools=json.dumps([schema])),
        read(QWEN, openai, functions=[schema | {"parameters": json.dumps(schema["parameters"])}]),
    ):
        assert (result.ids, result.mask, result.notes) == (expected.ids, expected.mask, "")


def parts(*flags):
    texts = "the cat", " my sister", " user"
    return [{"type": "text", "text": text} | flag for text, flag in zip(texts, flags, strict=False)]


@pytest.mark.parametrize(
    ("answer", "learnt"),
    [
        (assistant("b", weight=0), []),
        (assistant("b", weight="0"), []),
        (assistant("b", train=False), []),
        (assistant("b", training=True), ["b<|im_end|>"]),
        (assistant(""), []),
        (assistant(None, refusal="no"), ["no<|im_end|>"]),
        (assistant(parts({}, {"train": False}, {"weight": 1})), ["the cat", " user<|im_end|>"]),
        (assistant(parts({}, {"train": True}), train=False), [" my sister<|im_end|>"]),
        (assistant(parts({"weight": 0})), []),
        (
            assistant("the cat user", train_detail=[{"begin_offset": 3, "end_offset": 6, "train": True}]),
            [" cat", "<|im_end|>"],
        ),
        (
            assistant("b", reasoning_content=parts({"train": False}, {})),
            ["<think>\n", " my sister\n</think>\n\nb<|im_end|>"],
        ),
        (assistant("b", reasoning="c"), ["<think>\nc\n</think>\n\nb<|im_end|>"]),
    ],
)
def test_a_message_says_what_of_it_is_learnt(read, answer, learnt):
    assert read(QWEN, [user("q", train=True), answer]).learnt == ["q<|im_end|>", *learnt]


def test_a_system_turn_that_the_template_refuses_is_folded_into_the_question(read):
    result = read(NO_SYSTEM, [{"role": "system", "content": "s"}, *alternating("ab")])
    assert result.ids == read(NO_SYSTEM, alternating(["s\n\na", "b"])).ids
    assert "folded into the next user turn: 1 of 1 rows, the first at" in result.notes


@pytest.mark.parametrize(
    ("template", "messages", "note"),
    [
        (TEMPLATE, alternating("ab"), "does not use the tools of the row"),
        (QWEN, [user("a", name="Ann"), assistant("b")], "does not use the name of user messages"),
        (LLAMA, [user("a"), assistant("b", thinking="c")], "leaves out the assistant's reasoning:"),
        (QWEN, [user("a"), assistant("b", thinking="c"), *alternating("de")], "reasoning in earlier turns"),
        (LLAMA, alternating(["a", "  b\n"]), "changes the white space in the text of an assistant turn"),
        (
            QWEN.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}"),
            alternating(["a", "<think>c</think>b"]),
            "leaves out a part of the text of an assistant turn",
        ),
        (
            QWEN.replace("in messages %}", "in messages if m.role != 'system' %}"),
            [{"role": "system", "content": "user"}, *alternating("ab")],
            "leaves out the text of a system turn",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 70 else "",
)
def test_what_a_template_drops_or_changes_is_named(read, template, messages, note):
    result = read(template, messages, tools=TOOLS)
    assert result.learnt[0].startswith("b<|")
    assert note in result.notes
    assert result.notes.count("\n") == 0


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("{{ messages[0].content }}", alternating("ab"), "leaves out message 2"),
        ("{{ raise_exception('no') }}", alternating("ab"), "refuses this conversation: no"),
        (TEMPLATE, CALLING, "leaves out the tool calls of message 2"),
        (
            QWEN.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [user("a"), assistant("b", tool_calls=[call({}), call({})])],
            "leaves out some of the tool calls",
        ),
        (QWEN, [user("a"), assistant("", tool_calls=[call("{oops")])], "not a JSON object"),
        (QWEN, [user([{"type": "image_url", "image_url": {}}]), assistant("b")], "no processor for images"),
        (QWEN, [user("a"), assistant(None)], "assistant is missing or null"),
        (QWEN, [user("a"), assistant("b", weight=0.5)], "one is 0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_row_whose_lesson_would_be_lost_is_refused(read, template, messages, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        read(template, messages)


@pytest.mark.parametrize("exchange", [alternating("ab"), CALLING[1:]], ids=["questions", "calls"])
def test_ten_times_the_turns_render_ten_times_the_text(read, tokenizer, monkeypatch, exchange):
    sizes, own = [], tokenizer.apply_chat_template

    def counted(*args, **kwargs):
        sizes[-1] += len(text := own(*args, **kwargs))
        return text

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    for count in 10, 100:
        sizes.append(0)
        assert len(read(QWEN, [user("a"), *exchange * count], {"max_seq_len": 10**5}).learnt) == count
    assert sizes[1] < 11 * sizes[0]
