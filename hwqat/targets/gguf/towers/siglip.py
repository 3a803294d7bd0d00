"""The wrappers around SigLIP: SmolVLM, Gemma 3 and LFM2-VL."""

from dataclasses import replace
from math import ceil, isqrt
from typing import Any

from hwqat.targets.gguf.architecture import Settings
from hwqat.targets.gguf.parts import PLUS_ONE, Part
from hwqat.targets.gguf.towers.tower import GELUS, Tower


class Idefics3(Tower):
    projector = "idefics3"
    modules = "model.vision_model", "model.connector"
    names = {**Tower.names, "modality_projection.proj": "mm.model.fc"}
    guesses_order = True

    @property
    def test_size(self) -> int:
        """The side of the test image. llama.cpp scales each to the longest edge, and cuts it into tiles."""
        return ceil(int(self.image_processor.size["longest_edge"]) / self.image_size) * self.image_size

    def obstacle(self) -> str | None:
        return "scale_factor=1" if self.wrapper.scale_factor == 1 else super().obstacle()

    def settings(self) -> Settings:
        return super().settings() | {
            "vision.projector.scale_factor": self.wrapper.scale_factor,
            "vision.preproc_image_size": self.image_processor.size["longest_edge"],
        }

    def _outputs(self, model: Any, image: Any, **options: Any) -> Any:
        return super()._outputs(model, image, do_image_splitting=False)


class Gemma3(Tower):
    projector = "gemma3"
    names = {
        **Tower.names,
        "mm_soft_emb_norm": "mm.soft_emb_norm",
        "mm_input_projection_weight": "mm.input_projection.weight",
    }
    guesses_order = True

    def settings(self) -> Settings:
        pooled = self.image_size // self.config.patch_size // isqrt(self.wrapper.mm_tokens_per_image)
        return super().settings() | {"vision.projector.scale_factor": pooled}

    def arranged(self, part: Part) -> list[Part]:
        if part.name == "mm.soft_emb_norm.weight":
            return [replace(part, change=PLUS_ONE)]
        return [replace(part, is_wide=True) if part.name.startswith("mm.") else part]


class Lfm2Vl(Tower):
    projector = "lfm2"
    names = {**Tower.names, "layer_norm": "mm.input_norm", "linear_1": "mm.1", "linear_2": "mm.2"}

    @property
    def image_size(self) -> int:
        return isqrt(self.config.num_patches) * int(self.config.patch_size)

    def obstacle(self) -> str | None:
        if (activation := self.wrapper.projector_hidden_act) not in GELUS:
            return f"projector_hidden_act={activation}"
        if not self.wrapper.projector_bias or self.wrapper.downsample_factor == 1:
            return "a projector without biases or without downsampling"
        return super().obstacle()

    def settings(self) -> Settings:
        return super().settings() | {"vision.projector.scale_factor": self.wrapper.downsample_factor}

    def arranged(self, part: Part) -> list[Part]:
        return [self._as_kernel(part) if part.name == "v.patch_embd.weight" else part]
