"""Patterns for the files that transformers, tokenizers and hwqat write for a model."""

WEIGHT_FILES = (
    *("config.json", "generation_config.json", "model.ggml.safetensors", "extra.safetensors"),
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
)
MODEL_FILES = (
    *(*WEIGHT_FILES, "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "tekken.json", "chat_template.jinja"),
    *("additional_chat_templates/*.jinja", "processor_config.json", "*preprocessor_config.json"),
)
