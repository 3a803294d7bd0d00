"""A runtime as a contributor would add it: one file that holds the toy grid, which no other format can."""

import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from hwqat.grids.schemes import grid_of
from hwqat.models.weights import Weights
from hwqat.targets.target import Store
from toy.toy_grid import GROUPS_IN_A_BLOCK, TwoLevelWeight


class ToyTarget(Store):
    schemes = ("toy",)

    def write_weights(self, weights, folder):
        stored = {}
        for key, weight in weights.items():
            stored[key] = {"": weight}
            if isinstance(weight, TwoLevelWeight):
                shared = weight.block_scales.float().repeat_interleave(GROUPS_IN_A_BLOCK, 1)
                stored[key] = {
                    ":codes": grid_of(weights.assignment.schemes[key]).pack(weight.codes),
                    ":multiples": (weight.scales / shared).round().to(torch.int8),
                    ":block_scales": weight.block_scales,
                }
        tensors = {key + name: part for key, parts in stored.items() for name, part in parts.items()}
        save_file(tensors, folder / "model.toy.safetensors")
        return {key: sum(part.nbytes for part in parts.values()) for key, parts in stored.items()}

    def read(self, source):
        stored = load_file(source.folders[0] / "model.toy.safetensors")

        def load(key):
            if key in stored:
                return stored[key]
            packed, multiples, blocks = (
                stored[f"{key}:{part}"] for part in ("codes", "multiples", "block_scales")
            )
            codes = grid_of(source.assignment.schemes[key]).unpack(packed, source.structure.shapes[key][-1])
            scales = multiples * blocks.float().repeat_interleave(GROUPS_IN_A_BLOCK, 1)
            return TwoLevelWeight(codes, scales, block_scales=blocks)

        return Weights(source, source.assignment, GenerationConfig.from_pretrained(source.name), load)
