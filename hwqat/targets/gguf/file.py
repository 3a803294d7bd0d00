"""A GGUF file for llama.cpp, with the model's own codes and scales in its blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import torch
from torch import Tensor

from hwqat.config.schema import Quantization
from hwqat.errors import UserError, first_few
from hwqat.grids.integer import IntegerGrid
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, grid_of, make_scheme
from hwqat.kernels.activation_quantizers import Int8Blocks
from hwqat.models.assignment import Assignment
from hwqat.models.weights import Weights
from hwqat.output.report import FINETUNED
from hwqat.sources.generation_settings import Sampling, stop_tokens
from hwqat.sources.source import ModelSource
from hwqat.targets.gguf import description, memory, modelfile, runtime, tensors
from hwqat.targets.gguf.architecture import Architecture
from hwqat.targets.gguf.families.table import checked_architecture, unbroken_width
from hwqat.targets.gguf.parts import Part
from hwqat.targets.gguf.projector import Projector, projector_path
from hwqat.targets.gguf.vocabulary import STOP_ROLES, Vocabulary
from hwqat.targets.probe import FAR_TOKENS, Predicted, Probe
from hwqat.targets.serving import ServingBytes
from hwqat.targets.target import Target

SAMPLING = "temperature", "min_p", "repetition_penalty"  # what a file holds, with top_k and top_p
TOKEN_BYTES = 40  # about, with its type and its merge


class GgufFile(Target):
    is_file = True
    probe_tokens = FAR_TOKENS
    schemes = tuple(tensors.BLOCK_TYPES)

    def check(self, assignment: Assignment | None) -> None:
        super().check(assignment)
        list(self._parts())  # which refuses a tensor that llama.cpp has no place for
        for key, scheme in assignment.schemes.items() if assignment else ():
            self._check_blocks(key, grid_of(self.held_as(scheme)).block_size)
        if self.missing_runtime() and not type(self.spec.outline).__module__.startswith("transformers."):
            raise UserError(
                f"{self.spec.name} runs code of its own, which only a run in llama.cpp can check. "
                f"{self.missing_runtime()}"
            )
        self.notes = [*self._architecture.notes(), *self._projector.notes]
        self.notes += self._architecture.scheme_notes(assignment.schemes) if assignment else []
        self.notes += self.extra_heads_notes("The GGUF file") + self.generation_notes("llama.cpp", SAMPLING)
        if self.tokenizer is not None:  # a plan may have only the config
            self.notes += self._vocabulary.notes
            if left := [self._vocabulary.tokens[one] for one in self._stops[len(STOP_ROLES) :]]:
                self.notes.append(
                    f"GGUF has room for six stop tokens. Have llama.cpp stop at {', '.join(left)} too."
                )

    @property
    def context(self) -> int:
        return int(self._architecture.settings()["context_length"])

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
        if self.tokenizer is None:
            return TOKEN_BYTES * self.spec.vocabulary
        with TemporaryDirectory() as folder:
            tensors.finish(self._start(path := Path(folder, "header"), 0))
            added = 3 * tensors.ENTRY_BYTES + len(FINETUNED)  # training may add stop tokens, and to the name
            return path.stat().st_size + added + self._projector.header_bytes(Path(folder, "projector"))

    def serving_bytes(self, config: Quantization, context: int) -> ServingBytes:
        return memory.serving_bytes(self.spec, self._architecture.settings(), context)

    def file_type(self, assignment: Assignment | None) -> str:
        return str(description.file_type(assignment, self.spec.dtype).name.partition("_")[2])

    def companions(self, path: Path) -> list[Path]:
        return [projector_path(path)] if self._projector.tower else []

    def write(self, weights: Weights, path: Path) -> None:
        writer = self._start(path, description.file_type(weights.assignment, self.spec.dtype))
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
        stated = self._start(path, description.file_type(weights.assignment, self.spec.dtype)).kv_data[0]
        return found + tensors.differing_settings(reader, stated)

    def write_beside(self, path: Path, context: int | None = None) -> list[str]:
        """Write Ollama's Modelfile."""
        vocabulary, context = self._vocabulary, context or modelfile.context_that_fits(self._architecture)
        lines, notes = modelfile.template_lines(self.tokenizer, vocabulary.adds_bos, self._architecture.name)
        stops = [vocabulary.tokens[one] for one in self._stops if one in self.tokenizer.added_tokens_decoder]
        lines += modelfile.parameter_lines(self.spec.generation_config, stops, context)
        written = modelfile.write_modelfile([path, *self.companions(path)], lines)
        if context < self.context:
            notes.append(
                f"To save memory, its num_ctx is {context:,} of the model's {self.context:,} tokens."
            )
        return [f"For Ollama, {written.name} is beside it.", *notes]

    def missing_runtime(self) -> str | None:
        return runtime.missing_program()

    def run(self, path: Path, probe: Probe) -> Predicted:
        probe = replace(probe, stops=self._stops[: len(STOP_ROLES)])
        found = runtime.predict(path, probe, self.spec.vocabulary, self._vocabulary.splits_alike)
        return replace(found, is_approximate=not self._architecture.is_exact)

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

    @cached_property
    def _stops(self) -> list[int]:
        stops = stop_tokens(self.tokenizer, self.spec.generation_config, self.spec.config)
        # llama.cpp gives the first to the chat template as eos_token.
        stops.sort(key=lambda one: one != self.tokenizer.eos_token_id)
        return [one for one in stops if one < self.spec.vocabulary]

    def _start(self, path: Path, kind: int) -> gguf.GGUFWriter:
        """Return a writer that has all but the weights."""
        writer = tensors.start(path, self._architecture.name, kind, self._architecture.settings())
        description.add_origin(writer, self.spec.origin)
        self._vocabulary.describe(writer, self._stops)
        sampling = Sampling.of(self.spec.generation_config)
        writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")  # transformers' order
        writer.add_sampling_temp(sampling.temperature)
        writer.add_sampling_top_k(sampling.top_k)
        writer.add_sampling_top_p(sampling.top_p)
        writer.add_sampling_min_p(sampling.min_p)
        writer.add_sampling_penalty_repeat(sampling.repetition_penalty)
        writer.add_sampling_penalty_last_n(self.context)
        for name, constant in self._architecture.constants().items():
            writer.add_tensor(name, constant.numpy())
        return writer


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape without its ones, since llama.cpp takes a single row for a vector."""
    return tuple(size for size in shape if size != 1)
