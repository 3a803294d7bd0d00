"""A GGUF file for llama.cpp, with the model's own codes and scales in its blocks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from torch import Tensor

from hwqat.errors import UserError, first_few
from hwqat.grids.integer import IntegerGrid
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels.activation_quantizers import Int8Blocks
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weights
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf import runtime, tensors
from hwqat.targets.gguf.architecture import Architecture
from hwqat.targets.gguf.families.table import checked_architecture, unbroken_width
from hwqat.targets.gguf.parts import Part
from hwqat.targets.gguf.projector import Projector, projector_path
from hwqat.targets.gguf.vocabulary import Vocabulary
from hwqat.targets.target import Predicted, Target


class GgufFile(Target):
    is_file = True
    schemes = tuple(tensors.BLOCK_TYPES)

    def check(self, assignment: Assignment | None) -> None:
        super().check(assignment)
        list(self._parts())  # which refuses a tensor that llama.cpp has no place for
        for key, scheme in assignment.schemes.items() if assignment else ():
            self._check_blocks(key, grid_of(self.held_as(scheme)).block_size)
        self._vocabulary  # noqa: B018  # which refuses a tokenizer
        self.notes = [*self._architecture.notes(), *self._projector.notes]
        self.notes += self.extra_heads_notes("The GGUF file")

    def held_as(self, scheme: Scheme) -> Scheme:
        """Return, for a symmetric integer scheme, the smallest plain type with room for its codes."""
        if type(grid_of(scheme)) is not IntegerGrid or (scheme.group_size or 32) % 32:
            return scheme
        top = grid_of(scheme).limits[1]
        return make_scheme(next(name for name in ("q4_0", "q5_0", "q8_0") if GRIDS[name].limits[1] >= top))

    def trains(self, scheme: Scheme) -> bool:
        return scheme.name in self.schemes

    def activations(self, scheme: Scheme) -> Int8Blocks:
        return Int8Blocks(grid_of(scheme).block_size)

    def refusal(self, scheme: Scheme, layer: str) -> str:
        nearest = min(("q4_0", "q8_0"), key=lambda name: abs(int(name[1]) - scheme.weight_bits))
        remedy = f"{nearest} or float for {layer} and its like" if layer else "target=llama.cpp"
        cause = f"GGUF cannot hold the codes of {scheme}, and rounding again would undo the training."
        return f"{cause} Make the model with {remedy}."

    def unbroken_width(self, key: str) -> int:
        return unbroken_width(self.spec, key)

    def weight_bytes(self, assignment: Assignment, key: str) -> int:
        if key in self.spec.structure.ties:
            return 0
        parts = self._architecture.parts(key) if key in self._keys else self._projector.parts_of(key)
        return sum(tensors.most_bytes(part, assignment.schemes.get(key), self.spec.dtype) for part in parts)

    def header_bytes(self) -> int:
        with TemporaryDirectory() as folder:
            tensors.finish(self._start(path := Path(folder, "header"), 0, [])[0])
            stops = 3 * tensors.ENTRY_BYTES
            return path.stat().st_size + stops + self._projector.header_bytes(Path(folder, "projector"))

    def companions(self, path: Path) -> list[Path]:
        return [projector_path(path)] if self._projector.tower else []

    def write(self, weights: Weights, path: Path) -> None:
        assignment = weights.assignment
        kind = tensors.FILE_TYPES[assignment.asked or assignment.main.name if assignment else self.spec.dtype]
        writer, left = self._start(path, kind, weights.generation_config.eos_token_id)
        if left:
            self.notes.append(f"GGUF names three stop tokens. Have llama.cpp stop at {', '.join(left)} too.")
        tensors.add_parts(writer, self._parts(), weights, path.parent)
        tensors.finish(writer)
        for companion in self.companions(path):
            self._projector.write(weights, companion)

    def reader(self, path: Path) -> Callable[[], dict[str, Tensor]]:
        """Check that any tool's file is of this model, and return a function that reads its weights by key.

        The file has no tower, so any is this model's own.
        """
        stored, parts = {one.name: one for one in gguf.GGUFReader(path).tensors}, list(self._parts())
        theirs = {(name, _squeezed(one.shape[::-1].tolist())) for name, one in stored.items()}
        ours = {(part.name, _squeezed(part.shape)) for part in parts}
        odd = {name for name, _ in ours - theirs}
        odd |= {name for name, _ in theirs - ours if not self._architecture.is_spare(name)}
        if odd:
            raise UserError(f"{path} is not {self.spec.name}: they differ in {first_few(sorted(odd))}.")

        def read() -> dict[str, Tensor]:
            structure = self.spec.structure
            floats = {key: torch.empty(structure.shapes[key]) for key in self._keys}
            for part in parts:
                values = torch.tensor(gguf.dequantize(stored[part.name].data, stored[part.name].tensor_type))
                part.put_back(values.view(part.shape), floats[part.key])
            if others := [key for key in structure.keys if key not in floats]:
                assert isinstance(self.spec, ModelSource)
                own = self.spec.float_weights()
                floats |= {key: own.floats(key, torch.float32) for key in others}
            return floats

        return read

    def differences(self, weights: Weights, path: Path) -> list[str]:
        reader = gguf.GGUFReader(path)
        found = tensors.differing_parts(reader, self._parts(), weights)
        for companion in self.companions(path):
            found += tensors.differing_parts(gguf.GGUFReader(companion), self._projector.parts(), weights)
        same_tokens = reader.fields[gguf.Keys.Tokenizer.LIST].contents() == self._vocabulary.tokens
        return found + ([] if same_tokens else ["the vocabulary"])

    def write_beside(self, path: Path) -> None:
        """Write Ollama's Modelfile. Ollama takes the chat template and stop tokens from the GGUF file."""
        files = "".join(f"FROM ./{one.name}\n" for one in (path, *self.companions(path)))
        path.with_name("Modelfile").write_text(f"# ollama create NAME -f Modelfile\n{files}")

    def missing_runtime(self) -> str | None:
        return runtime.missing_program()

    def run(self, path: Path, text: str, ids: Tensor) -> Predicted:
        return runtime.predict(path, text, len(ids))

    def judge_companions(self, weights: Weights, path: Path) -> list[str]:
        return [self._projector.judge(weights, path, companion) for companion in self.companions(path)]

    @cached_property
    def _architecture(self) -> Architecture:
        return checked_architecture(self.spec)

    @cached_property
    def _keys(self) -> dict[str, None]:
        return dict.fromkeys(self._architecture.keys)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.spec.vocabulary, self._architecture.name)

    @cached_property
    def _projector(self) -> Projector:
        return Projector(self.spec, self.tokenizer, self._keys)

    def _parts(self) -> Iterator[Part]:
        return (part for key in self._keys for part in self._architecture.parts(key))

    def _check_blocks(self, key: str, block: int) -> None:
        layer = key.removesuffix(".weight")
        if self.spec.structure.layout(key).groups_outputs:
            raise UserError(
                f"The groups of {layer} and its like run along their outputs, and llama.cpp's along the "
                "inputs. Make the model from the float one, with target=llama.cpp."
            )
        if (width := self.unbroken_width(key)) % block == 0:
            return
        if not self._architecture.unbroken_width(key):
            raise UserError(f"GGUF's blocks of {block} do not divide the width {width} of {key}.")
        smaller = "Give it a scheme with blocks of 32 in quant.layers, or leave"
        remedy = smaller if width % 32 == 0 else "Leave"
        raise UserError(
            f"llama.cpp has the columns of {layer} in another order, in heads of {width}, which would break "
            f"its blocks of {block}. {remedy} it and its like in float with quant.skip."
        )

    def _start(
        self, path: Path, kind: int, stops: int | list[int] | None
    ) -> tuple[gguf.GGUFWriter, list[str]]:
        """Return a writer that has all but the weights, and the stop tokens that it has no room for."""
        writer = tensors.start(path, self._architecture.name, kind, self._architecture.settings())
        left = self._vocabulary.describe(writer, stops)
        for name, constant in self._architecture.constants().items():
            writer.add_tensor(name, constant.numpy())
        return writer, left


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape without its ones, since llama.cpp takes a single row for a vector."""
    return tuple(size for size in shape if size != 1)
