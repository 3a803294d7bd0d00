import pytest
from hypothesis import given
from hypothesis import strategies as st

from hwqat import UserError
from hwqat.config.loading import fields, load_config, section_of
from hwqat.config.writing import to_yaml
from hwqat.recipe import find_recipe, recipe_names


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.yaml"

    def load(content="", *overrides, recipe="qat"):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(find_recipe(recipe).config, path, overrides)

    return load


def test_overrides_win_over_the_file_and_the_file_over_defaults(load):
    config = load(
        "seed: 1\ntrain:\n  steps: 5\n  epochs: 2\ndata:\n  max_seq_len: 9", "train.steps=6", "train.steps=7"
    )
    assert (config.seed, config.train.steps, config.train.epochs) == (1, 7, 2)
    assert (config.data.train, config.data.max_seq_len) == ("self", 9)


def test_scalars_mean_what_they_look_like(load):
    config = load("optimizer:\n  lr: 2e-5\ntrain:\n  steps: 030\nmodel: 1.10", "quant.scheme=8da4w")
    assert (config.optimizer.lr, config.train.steps, config.model) == (2e-5, 30, "1.10")
    assert config.quant.scheme == "w4a8"


@pytest.mark.parametrize("written", ["a,b", "[a, b]", "['a', \"b\"]"])
def test_a_list_can_be_overridden(load, written):
    assert load("", f"quant.skip={written}").quant.skip == ["a", "b"]


@given(st.text(min_size=1).filter(lambda text: text not in ("null", "None")))
def test_any_prompt_survives_an_override_and_the_saved_config(load, text):
    config = load("", f"prompt={text}", recipe="generate")
    assert config.prompt == text
    assert load(to_yaml(config), recipe="generate") == config


@given(st.floats(0, 1e9))
def test_any_rate_survives_the_saved_config(load, lr):
    assert load(to_yaml(load("", f"optimizer.lr={lr}"))).optimizer.lr == lr


@pytest.mark.parametrize("recipe", recipe_names())
def test_the_shown_config_is_complete_commented_and_loads_back(load, recipe):
    schema = find_recipe(recipe).config
    assert load(to_yaml(schema()), recipe=recipe) == schema()
    assert [key for key, field in fields(schema) if not (field.description or section_of(field))] == []


def test_a_file_saved_on_windows_reads_the_same(load):
    clean = "seed: 3\ntrain:\n  steps: 5\n"
    assert load(b"\xef\xbb\xbf" + clean.replace("\n", "\r\n\r\n").encode()) == load(clean)


def test_an_optional_section_is_switched_on_by_a_key_and_off_by_null(load):
    assert load(recipe="distill").lora is None
    assert load("", "lora.rank=4", recipe="distill").lora.alpha == 32
    assert load("", "lora=null", recipe="dpo").lora is None


@pytest.mark.parametrize(
    ("content", "override", "message"),
    [
        ("", "optimiser.lr=1", "Unknown key optimiser.lr. Did you mean optimizer.lr?"),
        ("lr: 1", "seed=0", "Did you mean optimizer.lr?"),
        ("", "device=cpu", "--device"),
        ("", "lora.rank=4", "Unknown key lora.rank"),
        ("", "train.steps=0", "train.steps='0': should be greater"),
        ("", "optimizer.lr=nan", "finite"),
        ("", "optimizer.momentum=0.9", "no effect on adamw"),
        ("", "quant.scheme=w5", "w4a16, w4a8"),
        ("", "quant=w4a8", "quant is a section"),
        ("", "steps", "KEY=VALUE"),
        ("seed: 1\nseed: 2", "seed=0", "seed is set twice"),
        ("train:\n\tsteps: 1", "seed=0", "line 2"),
        ("- 1", "seed=0", "key: value"),
        ("format_version: 2", "seed=0", "format_version 2; this hwqat reads 1"),
        ("seed: 1".encode("utf-16"), "seed=0", "not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, content, override, message):
    with pytest.raises(UserError) as raised:
        load(content, override)
    assert message in str(raised.value)
