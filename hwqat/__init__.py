"""Quantization-aware training and fine-tuning of language models, on any device.

The public API is this module, and `hwqat.plugin` for the authors of backends.
"""

from hwqat.errors import RunError, UserError
from hwqat.pipeline.runner import run

__all__ = ["RunError", "UserError", "run"]
