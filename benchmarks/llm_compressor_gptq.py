"""A w4a16 model with groups of 32 by llm-compressor's GPTQ. Run it in an environment of its own."""

import sys
from pathlib import Path


def main(model: str, text: str, rows: int, length: int, folder: str, dtype: str) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(Path(text).read_text(encoding="utf-8")).input_ids
    stride = len(ids) // rows  # from all over the text, as hwqat takes its rows
    pieces = [ids[row * stride :][:length] for row in range(rows)]
    data = Dataset.from_dict({"input_ids": pieces, "attention_mask": [[1] * len(one) for one in pieces]})
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True, "observer": "mse"}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )
    module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    given = {"dataset": data, "recipe": recipe, "max_seq_length": length, "num_calibration_samples": rows}
    oneshot(model=module, processor=tokenizer, output_dir=folder, **given)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5], sys.argv[6])
