"""Quantization-aware training and fine-tuning of language models, on any device.

The public API is this module, `hwqat.recipe` for the authors of recipes, and `hwqat.plugin` for those of
backends.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hwqat.errors import RunError, UserError
from hwqat.running.runner import run

__all__ = ["RunError", "UserError", "calibrate", "export", "prepare", "run", "save"]

if TYPE_CHECKING:
    from hwqat.library.calls import calibrate, export, prepare, save
else:

    def __getattr__(name: str) -> object:
        """Import the library's calls on first use: they import torch, which the command puts off."""
        if name not in __all__:
            raise AttributeError(f"module 'hwqat' has no attribute {name!r}")
        return getattr(import_module("hwqat.library.calls"), name)
