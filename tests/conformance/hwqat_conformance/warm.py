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
for _module in (
    *("hwqat.cli.main", "hwqat.running.launching", "hwqat.running.request", "torch.distributed.run"),
    *("hwqat.targets.compressed_tensors.store", "transformers.models.llama.modeling_llama"),
):
    import_module(_module)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")  # 1,000 patterns
gc.freeze()  # so that no fork walks and copies all of it
atexit.register(gc.unfreeze)
