"""Losses over the vocabulary, taken a few tokens at a time."""
