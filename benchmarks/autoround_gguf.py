"""A GGUF file by AutoRound, with its own choice of a type for each layer. Needs `pip install auto-round`.

It reads the text that llama-imatrix reads. Its README advises no tuning steps for GGUF types.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

TYPES = "GGUF:Q4_0", "GGUF:Q5_0", "GGUF:Q8_0"  # its K-quants need a width that 256 divides


def make_with_autoround(model: str, text: str, rows: int, length: int, bits: float, path: Path) -> None:
    from auto_round import AutoRound, AutoScheme

    tokenizer, stride = AutoTokenizer.from_pretrained(model), length + 8  # it drops rows that are too short
    ids = tokenizer(Path(text).read_text(encoding="utf-8")).input_ids
    pieces = [tokenizer.decode(ids[row * stride : (row + 1) * stride]) for row in range(rows)]
    with TemporaryDirectory(dir=path.parent) as folder:
        (data := Path(folder, "rows.json")).write_text(json.dumps(pieces))
        given = {"dataset": str(data), "nsamples": rows, "seqlen": length, "batch_size": 1}
        scheme = AutoScheme(avg_bits=bits, options=TYPES, **given)
        tool = AutoRound(model, scheme=scheme, iters=0, enable_torch_compile=False, **given)
        tool.quantize_and_save(folder, format="gguf:q4_0")
        next(Path(folder).rglob("*.gguf")).rename(path)


if __name__ == "__main__":
    model, text, rows, length, bits, path = sys.argv[1:]
    make_with_autoround(model, text, int(rows), int(length), float(bits), Path(path))
