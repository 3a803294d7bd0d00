"""The arithmetic of quantization, one class for each family of grids. It needs only torch."""
