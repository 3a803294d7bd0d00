"""The hybrids of attention and Mamba-2: Nemotron-H and Granite 4."""

from dataclasses import dataclass, replace
from math import inf

from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.architecture import GATE_AND_UP, Architecture, Settings, expert_settings
from hwqat.targets.gguf.families.llama import Granite
from hwqat.targets.gguf.parts import DECAY, Part

MIXER = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
NO_LIMIT = None, (0, inf), [0, inf]


@dataclass(frozen=True)
class Mixer:
    heads: int
    head_size: int
    groups: int
    state_size: int
    kernel: int

    def check(self, architecture: Architecture) -> None:
        if (width := self.heads * self.head_size) % self.state_size:
            architecture.refuse(f"a state of {self.state_size} that does not divide its Mamba width {width}")

    def settings(self) -> Settings:
        return {
            "ssm.conv_kernel": self.kernel,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.state_size": self.state_size,
            "ssm.time_step_rank": self.heads,
            "ssm.group_count": self.groups,
        }

    def shaped(self, part: Part) -> Part:
        match part.name.split(".", 2)[-1]:
            case "ssm_conv1d.weight":
                return replace(part, shape=part.shape[::2])
            case "ssm_a":
                return replace(part, shape=(self.heads, 1), change=DECAY)
            case "ssm_d":
                return replace(part, shape=(self.heads, 1))
            case "ssm_norm.weight":
                return replace(part, shape=(self.groups, part.shape[0] // self.groups))
        return part


class NemotronH(Architecture):
    """Each block is one of four things, which llama.cpp tells apart by the sizes that are 0."""

    ropes = ()
    norm_epsilon = "layer_norm_epsilon"
    requires = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu",),
        "use_conv_bias": (True,),
        "use_bias": (False,),
        "time_step_limit": NO_LIMIT,
    }
    names = {
        **{f"mixer.{ours}": theirs for ours, theirs in MIXER.items()},
        **{f"mixer.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
        "norm_f": "output_norm",
        "norm": "attn_norm",
        "mixer.o_proj": "attn_output",
        "mixer.up_proj": "ffn_up",
        "mixer.down_proj": "ffn_down",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.experts.up_proj": "ffn_up_exps.weight",
        "mixer.experts.down_proj": "ffn_down_exps.weight",
        "mixer.shared_experts.up_proj": "ffn_up_shexp",
        "mixer.shared_experts.down_proj": "ffn_down_shexp",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    }

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        config = self.config
        self._has_experts = "moe" in config.layer_types
        self.name = "nemotron_h_moe" if self._has_experts else "nemotron_h"
        heads = config.mamba_num_heads, config.mamba_head_dim
        self._mixer = Mixer(*heads, config.n_groups, config.ssm_state_size, config.conv_kernel)

    def check(self) -> None:
        super().check()
        self._mixer.check(self)
        if self._has_experts:
            self.require({"mlp_bias": (False,)})
            if "mlp" in self.config.layer_types:
                self.refuse("both mlp and moe among its layer_types")

    def settings(self) -> Settings:
        config, settings = self.config, super().settings() | self._mixer.settings()
        if not self._has_experts:
            return settings
        groups = {"expert_group_count": config.n_group, "expert_group_used_count": config.topk_group}
        experts = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return {
            **settings,
            **expert_settings(*experts),
            **(groups if config.topk_group < config.n_group else {}),
            "expert_shared_count": config.n_shared_experts,
            "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
            "expert_weights_norm": config.norm_topk_prob,
            "expert_weights_scale": float(config.routed_scaling_factor),
            "moe_latent_size": config.moe_latent_size or 0,
        }

    def feed_forward_lengths(self) -> list[int]:
        widths = {"mlp": self.config.intermediate_size, "moe": self.config.moe_intermediate_size}
        return [widths.get(kind, 0) for kind in self.config.layer_types]

    def key_value_heads(self) -> list[int]:
        heads = self.config.num_key_value_heads
        return [heads if kind == "full_attention" else 0 for kind in self.config.layer_types]

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        return [self._mixer.shaped(whole)]


class GraniteHybrid(Granite):
    """Without a Mamba block it is llama.cpp's plain Granite. Without experts its shared MLP is the MLP."""

    requires = {
        "attention_bias": (False,),
        "mamba_conv_bias": (True,),
        "mamba_proj_bias": (False,),
        "mamba_expand": (2,),
        "time_step_limit": NO_LIMIT,
    }
    names = {
        **{f"mamba.{ours}": theirs for ours, theirs in MIXER.items()},
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": GATE_AND_UP,
        "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
        "shared_mlp.input_linear": ("ffn_gate_shexp", "ffn_up_shexp"),
        "shared_mlp.output_linear": "ffn_down_shexp",
    }

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        config = self.config
        self._has_mamba = "linear_attention" in config.layer_types
        plain = "granitemoe" if config.num_local_experts else "granite"
        self.name = "granitehybrid" if self._has_mamba else plain
        heads = config.mamba_n_heads, config.mamba_d_head
        self._mixer = Mixer(*heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_conv)

    def check(self) -> None:
        super().check()
        if self._has_mamba:
            self._mixer.check(self)
        elif self.config.num_local_experts:
            self.require({"position_embedding_type": ("rope",)})

    def settings(self) -> Settings:
        config = self.config
        settings = super().settings() | (self._mixer.settings() if self._has_mamba else {})
        settings["rope.scaling.finetuned"] = config.position_embedding_type == "rope"  # it is the switch
        if config.num_local_experts:
            experts = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
            settings |= expert_settings(*experts)
            settings["expert_shared_feed_forward_length"] = config.shared_intermediate_size
        return settings

    def feed_forward_lengths(self) -> int:
        config = self.config
        return int(config.intermediate_size if config.num_local_experts else config.shared_intermediate_size)

    def key_value_heads(self) -> list[int]:
        heads = self.config.num_key_value_heads
        return [heads * (kind != "linear_attention") for kind in self.config.layer_types]

    def arranged(self, whole: Part, names: tuple[str, ...], inner: str) -> list[Part]:
        if not self.config.num_local_experts:
            names = tuple(name.replace("_shexp", "") for name in names)
        return [self._mixer.shaped(part) for part in super().arranged(whole, names, inner)]
