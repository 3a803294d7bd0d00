"""Measuring a model: perplexity and KL, exact match, sample texts, and lm-eval's tasks."""
