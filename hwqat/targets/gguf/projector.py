"""`mmproj.gguf`: the vision tower and its projector, which llama.cpp reads from a file of their own."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hwqat.errors import RunError, UserError, first_few
from hwqat.models.spec import ModelSpec, quiet
from hwqat.models.weights import Weights
from hwqat.sources.reading import reading
from hwqat.targets.gguf import image_runtime, tensors
from hwqat.targets.gguf.parts import Part
from hwqat.targets.gguf.towers.table import TOWERS
from hwqat.targets.gguf.towers.tower import Tower

MOST_ERROR = 0.2  # relative; a tower in bf16 has a few hundredths, and one with a wrong tensor about 1


def projector_path(model: Path) -> Path:
    """Return the projector's path. It is named after any model but a run's, as models may share a folder."""
    return model.with_name("mmproj.gguf" if model.name == "model.gguf" else f"mmproj-{model.stem}.gguf")


class Projector:
    """All of a model but its language model. What llama.cpp cannot run of that is named in the `notes`."""

    def __init__(self, spec: ModelSpec, tokenizer: object, language_keys: Collection[str]) -> None:
        self._spec, self._language_keys = spec, language_keys
        others = [key for key in spec.structure.keys if key not in language_keys]
        self.tower, cause = self._find_tower(tokenizer)
        self._keys = dict.fromkeys(self.tower.keys if self.tower else ())
        held = tuple(f"{name}." for name in self.tower.modules) if self.tower else ()
        left = list(dict.fromkeys(".".join(key.split(".")[:2]) for key in others if not key.startswith(held)))
        self.notes = [f"The GGUF files leave out {first_few(left, 9)}, since {cause}."] if left else []

    def parts(self) -> Iterator[Part]:
        yield from (part for key in self._keys for part in self.parts_of(key))
        yield from self.tower.borrowed_parts() if self.tower else ()

    def parts_of(self, key: str) -> list[Part]:
        return self.tower.parts(key) if self.tower and key in self._keys else []

    def header_bytes(self, scratch: Path) -> int:
        """Return at most how many bytes the file holds beside the tower's tensors."""
        if not self.tower:
            return 0
        tensors.finish(self._start(scratch))
        borrowed = sum(tensors.most_bytes(part, None, torch.float32) for part in self.tower.borrowed_parts())
        return scratch.stat().st_size + borrowed

    def write(self, weights: Weights, path: Path) -> None:
        writer = self._start(path)
        tensors.add_parts(writer, self.parts(), weights, path.parent)
        tensors.finish(writer)

    def judge(self, weights: Weights, model: Path, path: Path) -> str:
        """Raise unless llama.cpp makes of an image what transformers does. Return a line for the user."""
        from PIL import Image  # only a wrapper's processor needs it

        if not shutil.which(image_runtime.IMAGE_PROGRAM):
            return f"{path.name} has not been run, since {image_runtime.IMAGE_PROGRAM} is not on the PATH."
        assert self.tower is not None
        pixels, side = _test_image(self.tower.test_size), self.tower.image_size
        if (theirs := image_runtime.first_features(model, path, pixels)) is None:
            return f"{path.name} is not checked: llama.cpp printed no features in time."
        ours = weights.assemble(torch.float32, without=self._language_keys)
        image = Image.fromarray(pixels[:side, :side].numpy())
        with quiet():
            error = _error(self.tower.features(ours, image), theirs)
            fault = None if error <= MOST_ERROR / 10 else self.tower.with_known_fault(ours, image)
        warning = ""
        if fault and (rest := _error(fault[0], theirs)) < error:
            error, warning = rest, f" That allows for a fault of its own. {fault[1]}"
        if not error <= MOST_ERROR:
            raise RunError(
                f"llama.cpp makes other features of an image from {path.name}, so the export is not kept: "
                f"their relative error is {error:.2g}."
            )
        return f"llama.cpp ran {path.name} on an image, at a relative error of {error:.1g}.{warning}"

    def _find_tower(self, tokenizer: object) -> tuple[Tower | None, str]:
        """Return the tower, if llama.cpp can run it, and the reason why any other part is left out."""
        spec, config, usual = self._spec, self._spec.config, "hwqat writes no such part for llama.cpp"
        # By the class, since published configs give their towers all kinds of model types.
        inner = getattr(type(getattr(config, "vision_config", None)), "model_type", "")
        if (kind := TOWERS.get((config.model_type, inner))) is None:
            return None, usual
        if not spec.processor_files:
            return None, "the model has no image processor, whose settings mmproj.gguf needs"
        try:  # the whole processor of some families needs packages that their images do not
            with reading("image processor", spec.name), quiet():
                image_processor = AutoImageProcessor.from_pretrained(
                    spec.name, revision=spec.revision, trust_remote_code=spec.trust_remote_code
                )
        except UserError as error:
            cause = f"mmproj.gguf needs the image processor's settings. {' '.join(str(error).split())}"
            return None, cause.rstrip(".")
        tower = kind(spec, image_processor, tokenizer)
        if obstacle := tower.obstacle():
            return None, f"llama.cpp cannot run a vision tower that has {obstacle}"
        return tower, usual

    def _start(self, path: Path) -> gguf.GGUFWriter:
        assert self.tower is not None
        writer = tensors.start(path, "clip", tensors.FILE_TYPES[self._spec.dtype], self.tower.settings())
        writer.add_type(gguf.GGUFType.MMPROJ)
        return writer


def _test_image(side: int) -> Tensor:
    """Return (side, side, 3) bytes: waves that run another way in each colour, to catch swapped axes."""
    rows, columns = torch.arange(side)[:, None, None], torch.arange(side)[None, :, None]
    phases = rows * torch.tensor([0.05, 0.31, -0.13]) + columns * torch.tensor([0.23, 0.02, 0.4])
    return (127.5 + 127 * phases.sin()).to(torch.uint8)


def _error(features: Tensor, theirs: Tensor) -> float:
    count = image_runtime.PRINTED_VALUES
    ours = torch.cat([features[0, :count], features[0, -count:]])[: len(theirs)].float()
    return float((ours - theirs).norm() / ours.norm().clamp(min=1e-4))
