"""llama.cpp itself, on our GGUF files."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from transformers.models.qwen3_5 import tokenization_qwen3_5

from hwqat import export
from hwqat.targets.gguf.vocabulary import SPLITTERS
from hwqat.testing import make_model

pytestmark = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")

AWKWARD = "The cat's 12345 dogs WON'T see  2 kings,\n\n\tdon't   they? CamelCase café 猫 🙂 a/b...\nend"
CONTEXT, CHUNKS = 64, 3
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def llama(tool, *arguments):
    done = subprocess.run(
        [f"llama-{tool}", *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def their_predictions(file, text):
    """Tokens and log-probabilities, from the file that it saves: its log may end before the result does."""
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "-fit", "off"
    sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", 1
    llama("perplexity", "-m", file, "-f", text, "--save-all-logits", f"{file}.logits", *sizes, *exact)
    words = torch.from_numpy(np.fromfile(f"{file}.logits", np.int32))
    ids, rows = words[5:].tensor_split([CHUNKS * CONTEXT])
    rows = rows.view(CHUNKS, CONTEXT // 2 - 1, -1)
    step, least = rows[..., :2].view(torch.float32).split(1, dim=-1)
    return ids.view(CHUNKS, CONTEXT).long(), least + step * rows[..., 2:].view(torch.uint16).float()


@torch.no_grad()
def our_predictions(folder, text):
    """llama.cpp scores the second half of each chunk, and saves nothing lower than 16 below the top."""
    ids = AutoTokenizer.from_pretrained(folder)(Path(text).read_text(), return_tensors="pt").input_ids
    ids = ids[0, : CONTEXT * CHUNKS].view(CHUNKS, CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    scores = model(ids).logits[:, CONTEXT // 2 : -1].log_softmax(-1)
    return ids, scores.maximum(scores.amax(-1, keepdim=True) - 16)


def perplexity(ids, scores):
    return math.exp(-label_scores(ids, scores).mean())


def label_scores(ids, scores):
    return scores.gather(-1, ids[:, CONTEXT // 2 + 1 :, None])


def lively_model(folder, family="llama", **changes):
    """With norms and biases that matter, and attention sharp enough for positions to."""
    model = AutoModelForCausalLM.from_pretrained(make_model(folder, family, initializer_range=0.2, **changes))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        (
            "llama",
            {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}},
        ),
        ("mistral", {"head_dim": 32}),
        ("mixtral", EXPERTS),
        ("qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3_moe", EXPERTS | {"head_dim": 32, "moe_intermediate_size": 32, "norm_topk_prob": True}),
        ("gemma", {"head_dim": 32}),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}),
        (
            "gemma3_text",
            GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_llama_cpp_finds_our_perplexity_in_each_family(assets, tmp_path, family, changes):
    source = lively_model(tmp_path / "source", family, **changes)
    export(source, "gguf", tmp_path / "m.gguf")
    ours, theirs = our_predictions(source, assets.text), their_predictions(tmp_path / "m.gguf", assets.text)
    assert perplexity(*theirs) == pytest.approx(perplexity(*ours), rel=1e-3)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0.02)


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mixtral", EXPERTS)])
def test_llama_cpp_finds_the_perplexity_that_q4_0_was_trained_to(run, assets, tmp_path, family, changes):
    source = make_model(tmp_path / "source", family, **changes)
    settings = (
        "quant.scheme=q4_0",
        "objective=labels",
        "optimizer.lr=3e-3",
        "train.steps=20",
        "train.save_every=0",
    )
    trained = run("qat", f"model={source}", *settings).model
    export(trained, "gguf", tmp_path / "m.gguf")
    ours, theirs = our_predictions(trained, assets.text), their_predictions(tmp_path / "m.gguf", assets.text)
    assert perplexity(*ours) < perplexity(*our_predictions(source, assets.text)) / 10
    # llama.cpp rounds the activations of these layers to 8 bits, which may send a token to another expert.
    assert perplexity(*theirs) == pytest.approx(perplexity(*ours), rel=3e-2 if family == "mixtral" else 5e-3)
    assert (label_scores(*ours) - label_scores(*theirs)).abs().median() < 1e-2


def test_rounded_to_nearest_the_file_is_llama_cpps_own_q4_0(run, assets, tmp_path):
    export(run("quantize", "quant.scheme=q4_0", "quant.init=rtn").model, "gguf", tmp_path / "ours.gguf")
    export(assets.model, "gguf", tmp_path / "float.gguf")
    llama("quantize", tmp_path / "float.gguf", tmp_path / "theirs.gguf", "Q4_0", 1)
    ours, theirs = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(tmp_path / name).tensors}
        for name in ("ours.gguf", "theirs.gguf")
    )
    assert ours == theirs
    assert (tmp_path / "ours.gguf").stat().st_size <= (tmp_path / "theirs.gguf").stat().st_size


def byte_level(folder, kind):
    patterns = {
        "qwen2": [PRETOKENIZE_REGEX],
        "llama-bpe": [TikTokenConverter().pattern],
        "dbrx": [TikTokenConverter().pattern],
        "qwen35": [tokenization_qwen3_5.PRETOKENIZE_REGEX],
        **{name: steps for steps, name in SPLITTERS.items() if name in ("tekken", "gpt-4o", "deepseek-v3")},
    }
    steps = [pre_tokenizers.Split(Regex(one), "isolated") for one in patterns.get(kind, ())]
    steps += [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in patterns)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([AWKWARD], trainer)
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "tekken":
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|start|> $A", special_tokens=[("<|start|>", 0)]
        )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=special[0], eos_token=special[1]
    ).save_pretrained(folder)


def sentence_pieces(folder, kind):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(AWKWARD[:-20].splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=360,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=kind == "llama",
            minloglevel=2,
        )
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    name = GemmaTokenizer.__name__ if kind.startswith("gemma") else "LlamaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name} | special))


@pytest.mark.parametrize("kind", [*SPLITTERS.values(), "dbrx", "llama", "gemma", "gemma4"])
def test_llama_cpp_finds_our_tokens(tmp_path, kind):
    family, changes = (
        ("gemma4_text", {"hidden_size_per_layer_input": 0}) if kind == "gemma4" else ("llama", {})
    )
    source = Path(make_model(tmp_path / "source", family, vocab_size=416, **changes))
    (sentence_pieces if kind in ("llama", "gemma", "gemma4") else byte_level)(source, kind)
    export(str(source), "gguf", tmp_path / "m.gguf")
    named = gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.pre"].contents()
    assert named == ("default" if kind in ("llama", "gemma") else kind)
    tokenizer = AutoTokenizer.from_pretrained(source)
    (tmp_path / "text").write_text(text := AWKWARD + tokenizer.eos_token, encoding="utf-8")
    theirs = llama("tokenize", "-m", tmp_path / "m.gguf", "-f", tmp_path / "text", "--ids", "--log-disable")
    assert json.loads(theirs.stdout) == tokenizer(text).input_ids
    assert len(tokenizer(text).input_ids) < len(text) * 0.8
