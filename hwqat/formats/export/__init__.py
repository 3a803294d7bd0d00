"""Writing a Hugging Face model in another tool's format."""
