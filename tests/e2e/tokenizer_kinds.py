"""Tiny models whose tokenizer.json has other steps than the class that their tokenizer_config.json names."""

import json
from pathlib import Path

from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from hwqat.testing import make_model

CORPUS = "The cat's 12345 dogs WON'T see  2 kings,\n\n\tdon't   they?   12 user assistant café 猫 a/b...\nend"
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CLASSES = {
    "digits": "GPT2Tokenizer",  # as SmolLM2
    "llama 3": "GPT2Tokenizer",
    "legacy pieces": "LlamaTokenizer",  # as Llama 2
    "pieces": "LlamaTokenizer",  # as its ChatML fine-tunes
}
PIECES = [*CORPUS.split(" "), *SPECIAL[1:], " ", "  ", "\n", "\t", "1", "2019", "'s", "🙂"]
texts = st.lists(st.sampled_from(PIECES) | st.text("ab1 .\n'é", max_size=4), min_size=1, max_size=12).map(
    "".join
)


def with_tokenizer(folder, kind, template=CHATML, **changes):
    """Write the model, and return its folder and its tokenizer.json as the `tokenizers` library runs it."""
    folder = Path(make_model(folder, **{"vocab_size": 448, "bos_token_id": 1, "eos_token_id": 2} | changes))
    tokenizer = pieces(kind) if "pieces" in kind else byte_level(kind)
    if kind != "digits":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    entries = {
        "tokenizer_class": CLASSES[kind],
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps(entries | {"legacy": False, "chat_template": template})
    )
    (folder / "chat_template.jinja").unlink()
    return folder, tokenizer


def byte_level(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama 3"))
    alphabet, splits = pre_tokenizers.ByteLevel.alphabet(), kind == "digits"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    first = (
        pre_tokenizers.Digits(True)
        if splits
        else pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    )
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, last]), decoders.ByteLevel()
    return tokenizer


def pieces(kind):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS.split(), trainers.BpeTrainer(show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocabulary, merges = (
        {one: number for number, one in enumerate(tokens)},
        list(map(tuple, learnt["merges"])),
    )
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True, fuse_unk=True))
    tokenizer.add_special_tokens(SPECIAL)
    if kind == "legacy pieces":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer
