"""Choosing a backend's kernels, and checking them against the reference before use."""
