"""Tiny generated models and data, on which any recipe runs offline in a moment."""

from hwqat.testing.assets import Assets, make_assets
from hwqat.testing.models import make_model
from hwqat.testing.text import TEMPLATE

__all__ = ["TEMPLATE", "Assets", "make_assets", "make_model"]
