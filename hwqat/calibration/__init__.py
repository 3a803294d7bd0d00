"""Fitting codes and scales to data, without training."""
