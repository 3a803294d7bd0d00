"""Imported by the fork server of `processes`, so that no forked run has to import torch again."""

import atexit
import gc
from importlib import import_module

from hwqat.backend.extensions import hide
from hwqat.recipe import find_recipe, recipe_names
from hwqat_conformance.haste import hasten

hasten()
hide()
for _name in recipe_names():
    find_recipe(_name)
for _module in "hwqat.cli.main", "torch.distributed.run", "transformers.models.llama.modeling_llama":
    import_module(_module)
gc.freeze()  # so that no fork walks and copies all of it
atexit.register(gc.unfreeze)
