"""The trainer, with its objectives, optimizers and checkpoints."""
