"""Layers that train through quantization, that keep their weights packed, or that call a kernel."""
