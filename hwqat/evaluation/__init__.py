"""Measuring a model: perplexity and KL, sample texts, and lm-eval's tasks."""
