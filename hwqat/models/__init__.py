"""A model's structure, its weights and their schemes, and its predictions."""
