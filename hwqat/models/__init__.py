"""Opening a model, its structure and weights, adapters, predictions and generation."""
