"""A backend's kernels for all that is not quantized: norms, attention, the loss, and decoding."""
