"""The backend for the GPUs of Apple's Macs."""
