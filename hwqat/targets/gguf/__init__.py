"""llama.cpp's file."""
