"""The backend for Intel GPUs, on torch's own XPU support."""
