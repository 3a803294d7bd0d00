"""An NVFP4 model, or an FP8 cache, by llm-compressor. Run it in an environment of its own.

A recipe is words joined by +, such as smoothquant+gptq+imatrix, or else cache-tensor or cache-attn_head.
"""

import json
import sys
from pathlib import Path
from typing import Any

# Of its range search. Its default of 200 tries 112 ranges, between which lie about ten E4M3 scales.
GRID = 40


def modifiers(recipe: str) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.qad import QADModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    if recipe.startswith("cache-"):
        cache = {"num_bits": 8, "type": "float", "strategy": recipe.removeprefix("cache-"), "dynamic": False}
        return [QuantizationModifier(kv_cache_scheme=cache)]
    words, scheme = recipe.split("+"), preset_name_to_scheme("NVFP4", ["Linear"])
    if "imatrix" in words:
        scheme.weights.observer, scheme.weights.observer_kwargs = "nvfp4_expanded_imatrix", {"grid": GRID}
    rounding = GPTQModifier if "gptq" in words else QuantizationModifier
    smoothing = {"smoothquant": SmoothQuantModifier, "awq": AWQModifier}
    return [
        *(kind() for word, kind in smoothing.items() if word in words),
        rounding(config_groups={"all": scheme}, ignore=["lm_head"]),
        *([QADModifier(reobserve_weights=False)] if "qad" in words else []),
    ]


def main(model: str, tokens: str, recipe: str, folder: str) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = json.loads(Path(tokens).read_bytes())
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    oneshot(
        model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        processor=AutoTokenizer.from_pretrained(model),
        dataset=data,
        recipe=modifiers(recipe),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
        output_dir=folder,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
