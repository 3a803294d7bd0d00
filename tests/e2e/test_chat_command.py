"""`hwqat chat`, beside transformers' own `generate`."""

import shutil

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoTokenizer

from hwqat.cli.main import main
from hwqat.inference.conversation import Printer
from hwqat.inference.generation import TextGenerator
from shortcuts import load_float


def chat(model, lines, *flags):
    return CliRunner().invoke(main, ["chat", str(model), "--device=cpu", "--max-new-tokens=5", *flags], lines)


@pytest.fixture
def prompts(monkeypatch, assets):
    """The text of each prompt that the model was given."""
    found, answer, tokenizer = [], TextGenerator.answer, AutoTokenizer.from_pretrained(assets.model)

    def recording(self, prompt, *rest, **options):
        found.append(tokenizer.decode(prompt))
        return answer(self, prompt, *rest, **options)

    monkeypatch.setattr(TextGenerator, "answer", recording)
    return found


@pytest.mark.parametrize("kind", ["model", "quantized"])
def test_each_answer_follows_from_the_whole_conversation(assets, kind):
    folder, tokenizer = getattr(assets, kind), AutoTokenizer.from_pretrained(assets.model)
    result, model = chat(folder, "the cat\n\na dog\n", "--system=be kind"), load_float(folder)
    messages, expected = [{"role": "system", "content": "be kind"}], ""
    for line in "the cat", "a dog":
        messages.append({"role": "user", "content": line})
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).input_ids
        text = tokenizer.decode(
            model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :], skip_special_tokens=True
        )
        messages.append({"role": "assistant", "content": text})
        expected += f"{text}\n"
    assert (result.exit_code, result.stdout) == (0, expected)
    assert "stops at --max-new-tokens" in result.stderr


def test_a_full_context_forgets_the_oldest_turn_and_an_endless_line_is_left_out(assets, prompts):
    result = chat(assets.model, f"{'x' * 130}\n{'y' * 300}\n{'z' * 130}\n", "--system=be kind")
    assert "That line is left out" in result.stderr
    assert "forgets the oldest turns" in result.stderr
    assert [("be kind" in one, "xxx" in one, "zzz" in one) for one in prompts] == [(1, 1, 0), (1, 0, 1)]


def test_a_model_without_a_template_continues_each_line(assets, prompts, tmp_path):
    plain = shutil.copytree(assets.model, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    assert "no chat template" in chat(plain, "the cat\na dog").stderr
    assert prompts == ["the cat", "a dog"]
    refused = chat(plain, "the cat", "--system=be kind")
    assert refused.exit_code == 2
    assert "cannot take --system" in refused.stderr


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(assets, prompts, monkeypatch):
    def interrupt(self, tokens):
        raise KeyboardInterrupt

    monkeypatch.setattr(Printer, "put", interrupt)
    result = chat(assets.model, "the cat\na dog\n")
    assert (result.exit_code, result.stderr.count("answer is stopped"), len(prompts)) == (0, 2, 2)


def test_a_character_of_several_tokens_is_printed_whole_and_at_once(assets, capsys):
    tokenizer = AutoTokenizer.from_pretrained(assets.model)
    printer, pieces = Printer(tokenizer), []
    for token in [0, *tokenizer("é猫🙂").input_ids]:
        printer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    assert pieces == ["", "", "é", "", "", "猫", "", "", "", "🙂"]
