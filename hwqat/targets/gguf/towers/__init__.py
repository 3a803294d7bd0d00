"""The vision towers that llama.cpp runs from a second file, its multimodal projector (mmproj)."""
