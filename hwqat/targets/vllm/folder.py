"""A compressed-tensors folder that vLLM takes, and that the transformers which it pins opens too."""

from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import torch

from hwqat.config.schema import Quantization
from hwqat.errors import RunError, UserError
from hwqat.grids.offsets import OffsetGrid
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import ASYMMETRIC, grid_of, make_scheme, plain_name
from hwqat.models.assignment import DEFAULT_TARGET, Assignment
from hwqat.models.weights import Weight, Weights
from hwqat.targets import own_process
from hwqat.targets.compressed_tensors.store import CompressedTensors
from hwqat.targets.converting import narrowed
from hwqat.targets.float_folder import FloatFolder
from hwqat.targets.probe import Predicted, Probe
from hwqat.targets.registry import SERVED
from hwqat.targets.serving import ServingBytes
from hwqat.targets.target import Target
from hwqat.targets.vllm import memory, selector
from hwqat.targets.vllm.files import VllmFiles
from hwqat.targets.vllm.kernels import describe
from hwqat.targets.vllm.names import siblings

RELEASE = "0.33.0"
GROUP_SIZES = 32, 64, 128  # Marlin's, its kernel for all three generations of GPU
# 3, 5 and 6 bits are packed in one way by vLLM, and in another by the compressed-tensors that it pins.
WIDER = {3: 4, 5: 8, 6: 8}
GENERATION_SETTINGS = "temperature", "min_p", "repetition_penalty", "max_new_tokens"  # that it reads
NOTES = {
    "fp8": "On GPUs before sm89, such as the A100, vLLM leaves the activations of fp8 in float.",
    "w8a8": "vLLM's CUTLASS kernel has no int8 on Blackwell (sm100). There, use fp8 or w8a16.",
    "mxfp4": "On Blackwell (sm100), vLLM rounds the activations of mxfp4 to FP4, which training did not.",
    "nvfp4-w4a4": "Before Blackwell (sm100), vLLM has no FP4 products, and so no FP4 activations.",
    "mxfp4-w4a4": "Before Blackwell (sm100), vLLM has no FP4 products. On it, FlashInfer's kernel gives some "
    "groups of activations twice the scale that vLLM's own code and training give them.",
    "fp8-block": "vLLM's DeepGEMM kernels round the activations' scales of fp8-block up to powers of two, "
    "which training did not. VLLM_USE_DEEP_GEMM_E8M0=0 turns that off.",
}
CACHE_NOTE = (
    "Beside an FP8 cache, vLLM's attention kernel may round the queries to FP8 too, which training did not."
)
IMAGES_NOTE = (
    "vLLM was asked about the cache for text alone. Where an image's tokens attend to each other both ways, "
    "as in Gemma 3, it may find no kernel unless it serves with --language-model-only."
)


class VllmFolder(Target):
    schemes = (
        *("w2a16", "w4a16", "w8a16", "w8a8"),
        *("fp8", "fp8-block", "nvfp4", "mxfp4", "nvfp4-w4a4", "mxfp4-w4a4"),
    )
    rounds_cache = True

    def holds(self, scheme: Scheme) -> bool:
        held = self.held_as(scheme)
        sizes = (None,) if held.activations else (None, *GROUP_SIZES)
        return super().holds(scheme) and (held.is_fp4 or held.group_size in sizes)

    def held_as(self, scheme: Scheme) -> Scheme:
        """Return vLLM's scheme: integer codes get 16-bit scales and, but for plain w8a8, float inputs."""
        grid = grid_of(scheme)
        is_plain_w8a8 = scheme.name == "w8a8" and scheme.group_size is None
        if is_plain_w8a8 or not grid.is_evenly_spaced or isinstance(grid, OffsetGrid):
            return scheme
        name = f"w{WIDER.get(scheme.weight_bits, scheme.weight_bits)}a16"
        held = make_scheme(name + (ASYMMETRIC if grid.has_zero_points else ""), None, self._served_dtype)
        size = scheme.group_size
        return replace(held, group_size=size and max((n for n in GROUP_SIZES if size % n == 0), default=size))

    def trains(self, scheme: Scheme) -> bool:
        return self.holds(scheme) and self.held_as(scheme).name == scheme.name != "mxfp4"

    def check(self, assignment: Assignment | None) -> None:
        super().check(assignment)
        self.notes = self.generation_notes("vLLM", GENERATION_SETTINGS)
        if assignment is None:
            return
        structure, schemes = self.spec.structure, assignment.schemes
        if layers := structure.conv1d_layers:
            raise UserError(f"vLLM cannot load transposed layers, such as {layers[0]}, quantized.")
        if in_towers := [key for key in schemes if structure.is_in_tower(key)]:
            raise UserError(
                f"vLLM has its own names for a tower's layers, so it would not find the scheme of "
                f"{in_towers[0]}. Leave the towers out of quant.layers."
            )
        held = self._held(assignment)
        for names in siblings(structure.linear):
            found = {held.schemes.get(f"{name}.weight"): name for name in reversed(names)}
            if len(found) > 1:
                both = [f"{name} is {schemes.get(f'{name}.weight', 'float')}" for name in found.values()]
                raise UserError(
                    f"{' and '.join(both)}, but vLLM runs them as one layer. "
                    "Name them together in quant.layers or quant.skip."
                )
            for key in (f"{name}.weight" for name in names[:-1]):
                rows = grid_of(schemes[key]).rows_together if key in schemes else 1
                if structure.shapes[key][0] % rows:
                    raise UserError(
                        f"vLLM joins {key} to the next layer, so {schemes[key].name}'s blocks of {rows} must "
                        f"divide its {structure.shapes[key][0]} outputs. Use fp8 for these layers."
                    )
        for key in structure.experts:
            self._files.expert_scheme(key, plain_name(held.schemes[key]) if key in schemes else None, True)
        self._files.check(self._as_stored(held))
        self.notes += self._notes(assignment)

    def sharing(self, assignment: Assignment) -> list[list[str]]:
        return [[f"{name}.weight" for name in names] for names in siblings(self.spec.structure.linear)]

    def weight_bytes(self, assignment: Assignment, key: str) -> int:
        return self._files.weight_bytes(self._as_stored(self._held(assignment)), key)

    def header_bytes(self) -> int:
        return self._files.header_bytes()

    def serving_bytes(self, config: Quantization, context: int) -> ServingBytes:
        return memory.serving_bytes(self.spec, context, config.serve_memory or 0, bool(config.kv_cache))

    def refusal(self, scheme: Scheme, layer: str) -> str:
        where = f" in {layer} and its like" if layer else ""
        return (
            f"vLLM cannot hold {scheme}{where}, and rounding again would undo the training. It holds plain "
            "integer codes by row or in groups of a multiple of 32, FP8 and FP4. "
            "Make the model with target=vllm."
        )

    def write(self, weights: Weights, path: Path) -> None:
        self._files.write(self._stored(weights), path)

    def differences(self, weights: Weights, path: Path) -> list[str]:
        reader = self._files if weights.assignment else FloatFolder(self.spec)
        return reader.differences(self._stored(weights), path)

    def missing_runtime(self) -> str | None:
        if not (absent := own_process.not_installed(selector.PACKAGES)):
            return None
        return (
            f"{absent[0]} is not installed. To have vLLM's selector asked: "
            f"pip install 'hwqat[vllm]' && pip install --no-deps vllm=={RELEASE}. "
            "On a GPU, try vllm serve FOLDER."
        )

    def run(self, path: Path, probe: Probe) -> Predicted:
        assignment = self.reopen(path).assignment
        layers = self._files.layers(assignment) if assignment else []
        remarks = []
        if choices := own_process.call(selector.ask, path, layers, self.spec.trust_remote_code):
            kernels, notes = describe(choices)
            remarks = [f"Its kernels would be, on {kernels}.", *notes]
        return Predicted(f"vLLM {version('vllm')}'s scheme selector (no kernel ran)", remarks=remarks)

    def runtime_kernels(self, assignment: Assignment) -> tuple[str, list[str]] | None:
        if self.missing_runtime():
            return None
        stored = self._as_stored(self._held(assignment))
        stated = self._files.quantization_config(stored)
        given = stated, self._files.layers(stored), selector.facts_of(self.spec.config)
        try:
            return describe(own_process.call(selector.choose, *given))
        except RunError as error:
            raise UserError(f"vLLM's selector does not take this model. {error}") from error

    @cached_property
    def _files(self) -> VllmFiles:
        return VllmFiles(self.spec, self.tokenizer)

    @cached_property
    def _usual(self) -> CompressedTensors:
        return CompressedTensors(self.spec)

    @property
    def _served_dtype(self) -> torch.dtype:
        return torch.float16 if self.spec.dtype == torch.float16 else torch.bfloat16

    def _held(self, assignment: Assignment) -> Assignment:
        return replace(
            assignment, schemes={key: self.held_as(one) for key, one in assignment.schemes.items()}
        )

    def _as_stored(self, assignment: Assignment) -> Assignment:
        """Leave the embedding in float: transformers opens no packed one, and vLLM no other or tied one."""
        embedding = f"{self.spec.structure.embedding}.weight"
        floats = {embedding, *(key for key, first in self.spec.structure.ties.items() if first == embedding)}
        schemes = {key: scheme for key, scheme in assignment.schemes.items() if key not in floats}
        experts = {key: plain_name(scheme) for key, scheme in assignment.of_role("experts").items()}
        target = DEFAULT_TARGET if self._usual.keeps_experts(experts) else SERVED
        return replace(assignment, schemes=schemes, target=target, asked=None)

    def _stored(self, weights: Weights) -> Weights:
        if weights.assignment is None:
            return weights
        assignment = self._as_stored(weights.assignment)

        def load(key: str) -> Weight:
            if key in assignment.schemes:
                return weights.load(key)
            return narrowed(weights.floats(key, self._served_dtype))

        return replace(weights, assignment=assignment, load=load)

    def _notes(self, assignment: Assignment) -> list[str]:
        stored = self._as_stored(assignment).schemes
        held = {self.held_as(scheme).name for scheme in set(stored.values())}
        notes = [note for name, note in NOTES.items() if name in held]
        if assignment.kv_cache:
            notes += [CACHE_NOTE, *([IMAGES_NOTE] if self.spec.structure.towers else [])]
        for bits in sorted({scheme.weight_bits for scheme in stored.values()} & WIDER.keys()):
            wider = WIDER[bits]
            notes.append(f"The {bits}-bit codes are unchanged, but each takes {wider} bits in this folder.")
        if stored.keys() != assignment.schemes.keys():
            notes.append(
                "The embedding has its quantized values as 16-bit floats, the one form that both vLLM and "
                "transformers load."
            )
        return notes
