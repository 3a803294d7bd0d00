"""transformers' format for quantized models, which a run's `model/` has by default."""
