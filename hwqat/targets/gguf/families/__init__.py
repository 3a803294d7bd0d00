"""The families that llama.cpp runs, each as it differs from the plain decoder."""
