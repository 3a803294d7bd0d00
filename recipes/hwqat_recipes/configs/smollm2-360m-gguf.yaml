# qat: a laptop model for llama.cpp, with no data. Then: hwqat export outputs/smollm2-360m --format gguf
model: HuggingFaceTB/SmolLM2-360M-Instruct
output_dir: outputs/smollm2-360m
quant:
  scheme: q4_0
