"""The backend for NVIDIA GPUs, and for AMD GPUs under a ROCm build of torch."""
