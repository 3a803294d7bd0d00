"""Qwen-VL's towers, which take an image as two equal frames of a video."""

from dataclasses import replace
from math import isqrt
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from hwqat.targets.gguf.architecture import Names, Required, Settings
from hwqat.targets.gguf.parts import Change, Part
from hwqat.targets.gguf.towers.tower import GELUS, Tower, as_rows

FIXED: Required = {"spatial_merge_size": (2,), "temporal_patch_size": (2,)}
ATTENTION: Names = {"norm1": "ln1", "attn.proj": "attn_out", "norm2": "ln2"}


class Qwen2Vl(Tower):
    projector = "qwen2vl_merger"
    modules = ("model.visual",)
    block_names: ClassVar[Names] = {
        **ATTENTION,
        "attn.qkv": ("attn_q", "attn_k", "attn_v"),
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
        **{f"mlp.{kind}_proj": f"ffn_{kind}" for kind in ("gate", "up", "down")},
    }
    names = {
        "patch_embed.proj": "v.patch_embd",
        "merger.ln_q": "v.post_ln",
        "merger.mlp.0": "mm.0",
        "merger.mlp.2": "mm.2",
    }
    requires = {**FIXED, "hidden_act": ("quick_gelu",)}
    guesses_order = True

    @property
    def image_size(self) -> int:
        """A small side, since the tower takes any."""
        return int(12 * self.config.patch_size)

    @property
    def widths(self) -> tuple[int, int]:
        shape = next(shape for key, shape in self.structure.shapes.items() if ".blocks.0.mlp." in key)
        return shape[1], shape[0]

    def obstacle(self) -> str | None:
        return self.other_rope(10_000) or super().obstacle()

    def arranged(self, part: Part) -> list[Part]:
        if part.name != "v.patch_embd.weight":
            return [part]
        shape = *part.shape[:2], *part.shape[3:]
        first, second = (Change(itemgetter((slice(None), slice(None), frame))) for frame in (0, 1))
        part = replace(part, shape=shape)
        return [replace(part, change=first), replace(part, name=f"{part.name}.1", change=second)]


class Qwen25Vl(Qwen2Vl):
    projector = "qwen2.5vl_merger"
    requires = {**FIXED, "hidden_act": ("silu",), "window_size": (112,)}

    def obstacle(self) -> str | None:
        full = [number for number in self.config.fullatt_block_indexes if number < self.config.depth]
        if full != list(range(self._period - 1, self.config.depth, self._period)):
            return f"fullatt_block_indexes={full}"
        return super().obstacle()

    def settings(self) -> Settings:
        return super().settings() | {"vision.n_wa_pattern": self._period}

    @property
    def _period(self) -> int:
        """The period of full attention. The other blocks attend within windows."""
        return int(min([*self.config.fullatt_block_indexes, self.config.depth])) + 1


class Qwen3Vl(Qwen2Vl):
    """Some blocks have a merger of their own, whose output joins an early block of the language model."""

    projector = "qwen3vl_merger"
    block_names = {
        **ATTENTION,
        "attn.qkv": "attn_qkv",
        "mlp.linear_fc1": "ffn_up",
        "mlp.linear_fc2": "ffn_down",
    }
    names = {
        "patch_embed.proj": "v.patch_embd",
        "pos_embed": "v.position_embd",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
    }
    requires = {**FIXED, "hidden_act": GELUS}
    guesses_order = False

    @property
    def image_size(self) -> int:
        return isqrt(self.config.num_position_embeddings) * int(self.config.patch_size)

    def obstacle(self) -> str | None:
        if self._stacked != sorted(set(self._stacked) & set(range(self.config.depth))):
            return f"deepstack_visual_indexes={self._stacked}"
        return super().obstacle()

    def settings(self) -> Settings:
        stacks = [number in self._stacked for number in range(self.config.depth)]
        return super().settings() | {"vision.spatial_merge_size": 2, "vision.is_deepstack_layers": stacks}

    def parts(self, key: str) -> list[Part]:
        if ".deepstack_merger_list." not in key:
            return super().parts(key)
        number, layer, attribute = key.split(".")[-3:]
        name = f"v.deepstack.{self._stacked[int(number)]}.{layer.removeprefix('linear_')}.{attribute}"
        shape = tuple(self.structure.shapes[key])
        return [Part(name, key, shape, is_wide=len(shape) == 1)]

    def features(self, model: Any, image: Any) -> Tensor:
        found = self._outputs(model, image)
        stacked = found.deepstack_features if self._stacked else ()
        return torch.cat([as_rows(one) for one in (found.pooler_output, *stacked)], dim=1)

    @property
    def _stacked(self) -> list[int]:
        has_mergers = any(".deepstack_merger_list." in key for key in self.structure.shapes)
        return list(self.config.deepstack_visual_indexes) if has_mergers else []
