"""A vision tower and its projector in llama.cpp's terms. This class is SigLIP, on which most are built."""

import re
from collections.abc import Mapping
from dataclasses import replace
from inspect import signature
from typing import Any, ClassVar

from torch import Tensor

from hwqat.models.spec import ModelSpec
from hwqat.targets.gguf.architecture import Names, Required, Settings, file_names, unmet_setting
from hwqat.targets.gguf.parts import Change, Part, split

IN_BLOCK = re.compile(r"\.(?:layers|blocks)\.(\d+)\.(.*)")
ONLY_FP32 = "v.patch_embd", "v.position_embd"
GELUS = "gelu_pytorch_tanh", "gelu", "gelu_new"


class Tower:
    projector: ClassVar[str]
    modules: ClassVar[tuple[str, ...]] = "model.vision_tower", "model.multi_modal_projector"
    block_names: ClassVar[Names] = {
        "layer_norm1": "ln1",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.out_proj": "attn_out",
        "layer_norm2": "ln2",
        "mlp.fc1": "ffn_up",
        "mlp.fc2": "ffn_down",
    }
    names: ClassVar[Mapping[str, str]] = {
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
    }
    """The names of the other modules and tensors, from within one of the `modules`."""
    requires: ClassVar[Required] = {"hidden_act": GELUS}
    guesses_order: ClassVar[bool] = False
    """Whether llama.cpp tells the MLP's two layers apart by their shapes, for the sake of old files."""

    def __init__(self, spec: ModelSpec, image_processor: Any, tokenizer: Any) -> None:
        self.structure, self.wrapper, self.config = spec.structure, spec.config, spec.config.vision_config
        self.image_processor, self.tokenizer = image_processor, tokenizer

    @property
    def keys(self) -> list[str]:
        """The keys of all tensors but SigLIP's pooling head, which no wrapper uses."""
        own = (key for key in self.structure.keys if key.startswith(tuple(f"{one}." for one in self.modules)))
        return [key for key in own if not self._inner(key).startswith("head.")]

    @property
    def image_size(self) -> int:
        """The side of an image that needs no resizing, of itself or of the position embedding."""
        return int(self.config.image_size)

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of the tower and of its MLP."""
        return self.config.hidden_size, self.config.intermediate_size

    def obstacle(self) -> str | None:
        """Return what llama.cpp would compute in another way, if anything."""
        if setting := unmet_setting(self.config, self.requires):
            return setting
        if self.guesses_order and len(set(self.widths)) == 1:
            return "an MLP as wide as the tower"
        return next((key for key in self.keys if not self.parts(key)), None)

    def other_rope(self, base: int) -> str | None:
        """Return the tower's rotary base as a setting, unless it is the `base` built into llama.cpp."""
        found = (getattr(self.config, "rope_parameters", None) or {}).get("rope_theta", base)
        return None if found == base else f"rope_theta={found}"

    def settings(self) -> Settings:
        config, processor = self.config, self.image_processor
        activation = getattr(config, "hidden_act", None) or config.hidden_activation
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        return {
            "projector_type": self.projector,
            "has_vision_encoder": True,
            "use_gelu": activation in GELUS,  # with neither, it is the quick GELU
            "use_silu": activation == "silu",
            "vision.image_size": self.image_size,
            "vision.patch_size": config.patch_size,
            "vision.block_count": config.num_hidden_layers,
            "vision.embedding_length": self.widths[0],
            "vision.feed_forward_length": self.widths[1],
            "vision.attention.head_count": config.num_attention_heads,
            "vision.attention.layer_norm_epsilon": float(getattr(config, "layer_norm_eps", 1e-6)),
            "vision.projection_dim": self.wrapper.get_text_config().hidden_size,
            "vision.image_mean": _by_channel(mean),
            "vision.image_std": _by_channel(deviation),
        }

    def parts(self, key: str) -> list[Part]:
        """Return a tensor's parts in the file, or none if llama.cpp has no place for it."""
        block = IN_BLOCK.search(key)
        inner, known = (block[2], self.block_names) if block else (self._inner(key), self.names)
        if not (names := file_names(known, inner, f"v.blk.{block[1]}." if block else "")):
            return []
        shape = tuple(self.structure.shapes[key]) or (1,)
        whole = Part(names[0], key, shape, is_wide=len(shape) == 1 or names[0].startswith(ONLY_FP32))
        return [one for part in split(whole, names) for one in self.arranged(part)]

    def arranged(self, part: Part) -> list[Part]:
        """Return a part in llama.cpp's shape and order."""
        return [part]

    def borrowed_parts(self) -> list[Part]:
        """Return the parts that the file takes from the language model."""
        return []

    @property
    def test_size(self) -> int:
        """The side of an image whose top left corner llama.cpp gives the tower first, and unresized."""
        return self.image_size

    def features(self, model: Any, image: Any) -> Tensor:
        """Return the (tokens, width) features that transformers makes of an image of the `image_size`."""
        return as_rows(self._outputs(model, image).pooler_output)

    def with_known_fault(self, model: Any, image: Any) -> tuple[Tensor, str] | None:
        """Return the features as some builds of llama.cpp get them wrong, and what to tell the user."""
        return None

    def _outputs(self, model: Any, image: Any, **options: Any) -> Any:
        inputs = self.image_processor(images=[image], do_resize=False, return_tensors="pt", **options)
        wanted = signature(model.model.get_image_features).parameters
        return model.model.get_image_features(**{name: x for name, x in inputs.items() if name in wanted})

    def _as_kernel(self, part: Part) -> Part:
        """Reshape a linear layer over flat patches, colours last, into the convolution that it is."""
        count, side = part.shape[0], self.config.patch_size
        change = Change(lambda x: x.view(count, side, side, 3).permute(0, 3, 1, 2))
        return replace(part, shape=(count, 3, side, side), change=change)

    def _inner(self, key: str) -> str:
        return next(key.removeprefix(f"{one}.") for one in self.modules if key.startswith(f"{one}."))


def _by_channel(values: Any) -> list[float]:
    return [float(value) for value in ([values] * 3 if isinstance(values, int | float) else values)]


def as_rows(features: Any) -> Tensor:
    """Return the first image's features as rows. transformers gives one tensor for all, or one each."""
    found: Tensor = features if isinstance(features, Tensor) else features[0]
    return found.flatten(0, -2)
