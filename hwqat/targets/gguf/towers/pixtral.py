"""Pixtral, the tower of Mistral Small 3 and Ministral 3."""

from dataclasses import replace
from operator import itemgetter

from hwqat.targets.gguf.architecture import Settings, unmet_setting
from hwqat.targets.gguf.parts import Change, Part, neighbours_paired
from hwqat.targets.gguf.towers.tower import GELUS, Tower

ROW_END = "[IMG_BREAK]"


class Pixtral(Tower):
    projector = "pixtral"
    block_names = {
        **{f"attention.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
        **{f"feed_forward.{kind}_proj": f"ffn_{kind}" for kind in ("gate", "up", "down")},
        "attention_norm": "ln1",
        "attention.o_proj": "attn_out",
        "ffn_norm": "ln2",
    }
    names = {
        "patch_conv": "v.patch_embd",
        "ln_pre": "v.pre_ln",
        "norm": "mm.input_norm",
        "patch_merger.merging_layer": "mm.patch_merger",
        "linear_1": "mm.1",
        "linear_2": "mm.2",
    }
    requires = {"hidden_act": ("silu", *GELUS)}

    @property
    def image_size(self) -> int:
        """A small side, since the tower takes any up to the config's."""
        return int(min(4 * self.wrapper.spatial_merge_size * self.config.patch_size, self.config.image_size))

    def obstacle(self) -> str | None:
        required = {"projector_hidden_act": GELUS, "vision_feature_layer": (-1,)}
        if setting := unmet_setting(self.wrapper, required):
            return setting
        if ROW_END not in self.tokenizer.get_added_vocab():
            return f"no {ROW_END} token"
        return self.other_rope(10_000) or super().obstacle()

    def settings(self) -> Settings:
        return super().settings() | {
            "vision.image_size": self.config.image_size,
            "vision.attention.layer_norm_epsilon": 1e-5,
            "vision.spatial_merge_size": self.wrapper.spatial_merge_size,
        }

    def arranged(self, part: Part) -> list[Part]:
        if not part.name.endswith(("attn_q.weight", "attn_k.weight")):
            return [part]
        head_size = self.config.hidden_size // self.config.num_attention_heads
        return [replace(part, rows=neighbours_paired(part.shape[0], head_size))]

    def borrowed_parts(self) -> list[Part]:
        """Return the embedding of the token with which llama.cpp ends each row of the image."""
        key, token = f"{self.structure.embedding}.weight", self.tokenizer.get_added_vocab()[ROW_END]
        shape = tuple(self.structure.shapes[key][1:])
        return [Part("v.token_embd.img_break", key, shape, change=Change(itemgetter(token)), is_wide=True)]
