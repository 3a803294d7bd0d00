"""Stop tokens, sampling, the context and the system message reach each runtime as the source means them."""

import shutil

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import hwqat
from chat_families import FAMILIES
from e2e.editing import edit, read
from e2e.tokenizer_kinds import with_tokenizer
from hwqat.data.default_system import with_default_system
from hwqat.data.templates import render
from hwqat.sources.generation_settings import Sampling, stop_tokens
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf.file import GgufFile
from hwqat.targets.gguf.server import serving
from hwqat.testing.text import make_tokenizer

SAMPLING = {"do_sample": True, "temperature": 0.3, "top_k": 12, "top_p": 0.7}
QUESTION = {"role": "user", "content": "Why?"}
NO_SYSTEM = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}[{{ m.content }}]{% endfor %}"
)
ONLY_PARTS = "{% for m in messages %}{{ m.role }}:{{ m.content[0].text }};{% endfor %}"
in_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0, 50, 1, 0, 1)),
        ({"do_sample": True}, (1, 50, 1, 0, 1)),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.05}, (0, 50, 1, 0, 1.05)),
        ({"temperature": 0.6, "min_p": 0.1}, (0.6, 50, 1, 0.1, 1)),
        ({"temperature": 1.0, "top_k": 50}, (0, 50, 1, 0, 1)),
    ],
)
def test_sampling_is_what_transformers_does_or_the_file_plainly_means(settings, expected):
    assert Sampling.of(GenerationConfig.from_dict(settings)) == Sampling(*expected)


@in_llama_cpp
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_llama_cpp_samples_as_the_source_does_and_the_rest_is_named(tmp_path, file, capsys):
    folder, _ = with_tokenizer(tmp_path / "source", "digits")
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit(folder / file, **SAMPLING, no_repeat_ngram_size=3)
    hwqat.export(folder, "gguf", tmp_path / "m.gguf")
    assert (
        "does not read these generation settings of the source: no_repeat_ngram_size=3."
        in capsys.readouterr().err
    )
    with serving(tmp_path / "m.gguf", 64) as ask:
        used = ask("/completion", prompt=[7], n_predict=1, logit_bias=[["a", 99]])["generation_settings"]
    names = "temperature", "top_k", "top_p", "min_p", "repeat_penalty"
    assert [used[name] for name in names] == pytest.approx([0.3, 12, 0.7, 0, 1])


def test_vllm_is_told_what_transformers_takes_for_granted(assets, tmp_path, monkeypatch):
    monkeypatch.setattr("hwqat.targets.vllm.folder.VllmFolder.missing_runtime", lambda _: "Not now.")
    hwqat.export(assets.model, "vllm", tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["temperature"] == 0


def test_every_token_that_the_source_stops_at_ends_an_answer(tmp_path, capsys):
    """The generation config has one, the tokenizer another, the template a third and the config a fourth."""
    folder, _ = with_tokenizer(tmp_path / "source", "digits")
    edit(folder / "generation_config.json", eos_token_id=300)
    edit(folder / "config.json", eos_token_id=[0, 77])  # 77 is no special token
    hwqat.export(folder, "float", tmp_path / "out")
    assert "answers end at </s> and <|im_end|> and <unk>" in capsys.readouterr().err
    assert read(tmp_path / "out/generation_config.json")["eos_token_id"] == [300, 2, 4, 0]
    hwqat.export(folder, "gguf", tmp_path / "m.gguf")  # whose judge makes llama.cpp write each
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.eos_token_ids"].contents() == [
        2,
        300,
        4,
        0,
    ]


def test_a_token_that_also_stands_inside_an_answer_is_no_stop():
    tokenizer = make_tokenizer({"stop_token": "<|stop|>", "return_token": "<|return|>"}, FAMILIES["harmony"])
    stops = stop_tokens(tokenizer, GenerationConfig(), AutoConfig.for_model("llama"))
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|end|>", "<|return|>"]


@in_llama_cpp
def test_a_tokenizer_that_appends_eos_gives_a_file_that_runs(assets, tmp_path, capsys):
    folder = shutil.copytree(assets.model, tmp_path / "source")
    AutoTokenizer.from_pretrained(folder, add_eos_token=True).save_pretrained(folder)
    hwqat.export(folder, "gguf", tmp_path / "m.gguf")
    assert "llama.cpp ran it" in capsys.readouterr().err
    assert not gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.add_eos_token"].contents()


@pytest.mark.parametrize(
    ("rope", "others", "expected"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, {}, 1024),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, {}, 256),
        ({"rope_type": "linear", "factor": 2.0}, {}, 512),
        ({"rope_type": "linear", "factor": 8.0}, {"max_sequence_length": 1024}, 1024),
        ({"rope_type": "default"}, {}, 256),
    ],
)
def test_scaled_rotary_embeddings_lengthen_the_context(assets, tmp_path, rope, others, expected):
    folder = shutil.copytree(assets.model, tmp_path / "source")
    edit(folder / "config.json", rope_parameters=rope | {"rope_theta": 1e4}, **others)
    source = ModelSource(str(folder))
    assert source.context_length == GgufFile(source).context == expected


@pytest.mark.parametrize(
    "template", [*FAMILIES.values(), ONLY_PARTS, "\n  {% if true %}" + ONLY_PARTS + "{% endif %}", NO_SYSTEM]
)
def test_a_default_system_message_stays_text_and_gives_way_to_the_users(template):
    tokenizer = make_tokenizer(template=template)

    @given(
        st.lists(st.sampled_from([*"a'\"\\\n\r\té猫", "{{ 1 }}", "{% if", "%}", "\\n"]), min_size=1).map(
            "".join
        )
    )
    def check(system):
        changed = with_default_system(tokenizer, system)
        if template == NO_SYSTEM:
            assert render(changed, [QUESTION]) == f"[{system}\n\nWhy?]"
            return
        assert render(changed, [QUESTION], True) == render(
            tokenizer, [{"role": "system", "content": system}, QUESTION], True
        )
        own = [{"role": "system", "content": "Mine."}, QUESTION]
        assert render(changed, own) == render(tokenizer, own)

    check()


def test_the_system_message_of_training_is_the_results_default(run, assets):
    made = run("lora", f"data.train={assets.chat}", "data.system=Be brief.")
    for folder in made.model, made.folder / "adapter":
        assert render(AutoTokenizer.from_pretrained(folder), [QUESTION]).startswith(
            "<|start|>system\nBe brief."
        )
