"""Qwen, from the plain decoder to the gated DeltaNet of Qwen3-Next and Qwen3.5."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from hwqat.targets.gguf.architecture import Architecture, Names, Settings, expert_settings
from hwqat.targets.gguf.parts import DECAY, PLUS_ONE, Part


class Qwen2(Architecture):
    name = "qwen2"
    requires = {}


class Qwen2Vl(Qwen2):
    name = "qwen2vl"

    def settings(self) -> Settings:
        sections = self.rope.get("mrope_section", [16, 24, 24])
        return super().settings() | {"rope.dimension_sections": [*sections, 0]}


class Qwen3(Architecture):
    name = "qwen3"


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    requires = {
        **Qwen3.requires,
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([], None),
    }

    def settings(self) -> Settings:
        config = self.config
        experts = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return super().settings() | expert_settings(*experts)


class Qwen3Vl(Qwen3):
    """The rotary pairs take a token's time, row and column in turn, and the time once those run out."""

    name = "qwen3vl"
    usual_sections = 24, 20, 20

    def settings(self) -> Settings:
        stacked = getattr(getattr(self.wrapper, "vision_config", None), "deepstack_visual_indexes", None)
        deepstack = {"n_deepstack_layers": len(stacked)} if stacked else {}
        return super().settings() | {"rope.dimension_sections": [*self._sections(), 0]} | deepstack

    @property
    def is_exact(self) -> bool:
        return not self._unrotated

    def notes(self) -> list[str]:
        pairs = self.rotary_size // 2
        note = f"llama.cpp does not rotate {self._unrotated} of the slowest of {pairs} rotary pairs."
        return super().notes() + ([note] if self._unrotated else [])

    @property
    def _unrotated(self) -> int:
        return self._sections()[0] - len(range(0, self.rotary_size // 2, 3))

    def _sections(self) -> tuple[int, int, int]:
        pairs, stated = self.rotary_size // 2, self.rope.get("mrope_section", self.usual_sections)
        rows, columns = (len(range(axis, min(pairs, 3 * stated[axis]), 3)) for axis in (1, 2))
        return pairs - rows - columns, rows, columns


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    name = "qwen3vlmoe"


class _DeltaNet(Qwen3):
    """Most blocks have a gated DeltaNet in the place of attention."""

    rope_reads = ("partial_rotary_factor",)
    names: ClassVar[Names] = {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }

    def check(self) -> None:
        super().check()
        self.require({"linear_value_head_dim": (self.config.linear_key_head_dim,)})
        self.require_period(self._period, "linear_attention")

    def settings(self) -> Settings:
        config = self.config
        return super().settings() | {
            "full_attention_interval": self._period,
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        match inner.removesuffix(".weight").split("."):
            case "linear_attn", "conv1d":
                return [replace(whole, shape=whole.shape[::2])]
            case "linear_attn", "A_log":
                return [replace(whole, change=DECAY)]
            case *owner, last if last.endswith("norm") and owner != ["linear_attn"]:
                return [replace(whole, change=PLUS_ONE)]
        return super().arranged(whole, names, inner)

    def is_spare(self, name: str) -> bool:
        """Allow also the block that predicts further tokens."""
        return super().is_spare(name) or name.startswith(f"blk.{self.depth}.")

    @property
    def _period(self) -> int:
        return int([*self.config.layer_types, "full_attention"].index("full_attention")) + 1


class _SharedExpert(Qwen3Moe):
    def feed_forward_lengths(self) -> int:
        return int(self.config.shared_expert_intermediate_size)

    def settings(self) -> Settings:
        return super().settings() | {"expert_shared_feed_forward_length": self.feed_forward_lengths()}


class Qwen3Next(_DeltaNet, _SharedExpert):
    name = "qwen3next"
    names = {
        **_DeltaNet.names,
        "linear_attn.in_proj_qkvz": ("attn_qkv", "attn_gate"),
        "linear_attn.in_proj_ba": "ssm_ba",
    }

    def check(self) -> None:
        super().check()
        if not self.config.num_experts:
            self.refuse("num_experts=0")

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        """Separate queries, keys, values and gates, which the model has side by side for each key head."""
        if inner != "linear_attn.in_proj_qkvz.weight":
            return super().arranged(whole, names, inner)
        size, (height, width) = self.config.linear_key_head_dim, whole.shape
        heads = torch.arange(height).view(self.config.linear_num_key_heads, -1)
        runs = *heads[:, : 2 * size].chunk(2, dim=1), *heads[:, 2 * size :].chunk(2, dim=1)
        *mixed, gates = (run.flatten() for run in runs)
        return [
            replace(whole, name=name, shape=(len(rows), width), rows=rows)
            for name, rows in zip(names, (torch.cat(mixed), gates), strict=True)
        ]


class Qwen35(_DeltaNet, Qwen3Vl):
    name = "qwen35"
    usual_sections = 11, 11, 10
    names = {
        **_DeltaNet.names,
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
    }

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        size, height = self.config.linear_value_head_dim, whole.shape[0]
        match inner.removesuffix(".weight").split("."):
            case "linear_attn", "in_proj_qkv" | "in_proj_z" | "conv1d":  # the values come last
                values = self._tiled(size)
                rows = torch.cat([torch.arange(first := height - len(values)), first + values])
                return [replace(whole, shape=(height, whole.shape[-1]), rows=rows)]
            case "linear_attn", "in_proj_a" | "in_proj_b" | "dt_bias":
                return [replace(whole, rows=self._tiled(1))]
            case "linear_attn", "A_log":
                return [replace(whole, rows=self._tiled(1), change=DECAY)]
            case "linear_attn", "out_proj" if self.unbroken_width(whole.key):
                return [replace(whole, columns=self._tiled(size))]
        return super().arranged(whole, names, inner)

    def unbroken_width(self, key: str) -> int | None:
        config = self.config
        is_moved = 1 < config.linear_num_key_heads < config.linear_num_value_heads
        return config.linear_value_head_dim if is_moved and "linear_attn.out_proj" in key else None

    def _tiled(self, size: int) -> Tensor:
        """Return llama.cpp's order of value channels: it interleaves the heads that share a key head."""
        channels = torch.arange(self.config.linear_num_value_heads * size)
        return channels.view(self.config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()


class Qwen35Moe(Qwen35, _SharedExpert):
    name = "qwen35moe"
