"""The runtimes that a model is written for: what each holds, and writing and reading its files."""
