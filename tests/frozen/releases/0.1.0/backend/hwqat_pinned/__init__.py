"""The pinned backend for hwqat."""
