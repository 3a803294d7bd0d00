"""The library API: QAT on a live model, in the user's own training loop."""
