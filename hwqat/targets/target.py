"""What a runtime answers for: which schemes it holds, and its files."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from hwqat.config.schema import Quantization
from hwqat.errors import UserError, first_few
from hwqat.grids.scheme import Scheme
from hwqat.grids.schemes import GRIDS, MIXES, grid_of, make_scheme, plain_name
from hwqat.kernels.activation_quantizers import ActivationQuantizer
from hwqat.models.assignment import Assignment, Fp8Cache
from hwqat.models.spec import ModelSpec
from hwqat.models.weights import Weight, Weights
from hwqat.sources.extras import write_extras
from hwqat.sources.generation_settings import (
    GENERATION,
    Sampling,
    listed,
    settings_but,
    stop_tokens,
    with_stops,
)
from hwqat.sources.source import ModelSource
from hwqat.sources.tokenizer import save_tokenizer
from hwqat.targets.older_readers import Entries, model_config
from hwqat.targets.probe import Predicted, Probe
from hwqat.targets.serving import ServingBytes

# A safetensors file describes each tensor in JSON, and a quantized matrix is several tensors.
ENTRY_BYTES = 112  # at most, beside the weight's key
MOST_PARTS = 4


class Target(ABC):
    """A runtime's format, for one model."""

    is_file: ClassVar[bool] = False
    probe_tokens: ClassVar[int] = 64
    """A runtime with its own code for positions needs far more. transformers may be slow in 16 bits."""
    schemes: ClassVar[Collection[str]]
    """The names of the schemes that it holds."""
    rounds_cache: ClassVar[bool] = False
    """Whether its files can say that keys and values are rounded to FP8."""

    def __init__(self, spec: ModelSpec, tokenizer: Any = None) -> None:
        self.spec = spec
        self.tokenizer = tokenizer
        self.notes: list[str] = []
        """What the user should know of the result."""

    def holds(self, scheme: Scheme) -> bool:
        return plain_name(self.held_as(scheme)) in self.schemes

    def held_as(self, scheme: Scheme) -> Scheme:
        """Return the scheme that the runtime gives the same codes. `write` gets the weights in that form."""
        return scheme

    def trains(self, scheme: Scheme) -> bool:
        """Return whether a run for this runtime may have the scheme: it must compute what training does."""
        ours, theirs = grid_of(scheme), grid_of(self.held_as(scheme))
        return self.holds(scheme) and ours.rounds_activations == theirs.rounds_activations

    def trained_names(self) -> list[str]:
        return [name for name in GRIDS | MIXES if self.trains(make_scheme(MIXES.get(name, name)))]

    def activations(self, scheme: Scheme) -> ActivationQuantizer | None:
        """Return how the runtime rounds such a layer's input, if it does so beyond what the scheme says."""
        return None

    def check_settings(self, config: Quantization) -> None:
        """Refuse settings that the runtime cannot take, and that a run's assignment does not show."""
        return

    def check(self, assignment: Assignment | None) -> None:
        """Refuse what the runtime cannot run, before any weight is read. None stands for a float model."""
        for number, (scheme, _, layers) in enumerate(assignment.groups() if assignment else ()):
            if not self.holds(scheme):
                raise UserError(self.refusal(scheme, layers[0] if number else ""))

    def refusal(self, scheme: Scheme, layer: str) -> str:
        """Return the message that refuses a scheme. `layer` is one that has it, or "" for the main one."""
        return f"This format cannot hold {scheme.name}. It holds {', '.join(self.schemes)}."

    def extra_heads_notes(self, file: str) -> list[str]:
        """Return a note that `file` lacks the model's further heads, if it has any."""
        heads = first_few(list(self.spec.extras)) if self.spec.extra_bytes else None
        return [f"{file} leaves out the further heads ({heads})."] if heads else []

    def generation_notes(self, runtime: str, held: Collection[str] = ()) -> list[str]:
        """Return a note on the source's generation settings but for those `held` by the runtime."""
        if (settings := self.spec.generation_config) is None:
            return []
        sampling, left = Sampling.of(settings), settings_but(settings, held)
        if sampling.temperature and "temperature" not in held:
            left[:0] = [f"{name}={getattr(sampling, name)}" for name in ("temperature", "top_k", "top_p")]
        return (
            [f"{runtime} does not read these generation settings of the source: {', '.join(left)}."]
            if left
            else []
        )

    def size(self, assignment: Assignment | None) -> int:
        """Return the bytes of the weights' values, without the files' headers."""
        return sum(self.value_bytes(assignment, key) for key in self.spec.structure.keys)

    def value_bytes(self, assignment: Assignment | None, key: str) -> int:
        structure = self.spec.structure
        if assignment and key in assignment.schemes:
            return ceil(structure.shapes[key].numel() * self.bits(assignment, key) / 8)
        dtype = self.float_dtypes(assignment)[len(structure.shapes[key]) == 1]
        return structure.shapes[key].numel() * (4 if key in structure.buffers else dtype.itemsize)

    def bits(self, assignment: Assignment, key: str) -> float:
        """Return the bits that each value of a quantized weight takes, with its share of the scales."""
        return grid_of(self.held_as(assignment.schemes[key])).bits_per_weight(self.spec.structure.width(key))

    def float_dtypes(self, assignment: Assignment | None) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtypes of the matrices, and of the vectors, that are not quantized."""
        return self.spec.dtype, self.spec.dtype

    def sharing(self, assignment: Assignment) -> list[list[str]]:
        """Return the sets of keys whose weights must have one scheme."""
        return []

    def unbroken_width(self, key: str) -> int:
        """Return the width that the blocks of that matrix's scheme must divide."""
        return self.spec.structure.width(key)

    def weight_bytes(self, assignment: Assignment, key: str) -> int:
        """Return at most how many bytes that tensor adds to the weight files, under its scheme."""
        raise UserError(
            "The size of this target's file is not known ahead. Leave out quant.size and quant.bits."
        )

    def header_bytes(self) -> int:
        """Return at most how many bytes the weight files hold beside the tensors."""
        return 0

    def serving_bytes(self, config: Quantization, context: int) -> ServingBytes:
        """Return what the runtime holds beside the weights, with a cache for so many tokens."""
        raise UserError("quant.serve_memory needs target=llama.cpp, vllm or mlx. Otherwise set quant.size.")

    def file_type(self, assignment: Assignment | None) -> str | None:
        """Return the runtime's own name for a model that was made for it, if it has such names."""
        return None

    def companions(self, path: Path) -> list[Path]:
        """Return the files that `write` makes beside the file `path`."""
        return []

    @abstractmethod
    def write(self, weights: Weights, path: Path) -> object:
        """Write the weights to `path`, which is an empty folder or the file to make."""

    @abstractmethod
    def differences(self, weights: Weights, path: Path) -> list[str]:
        """Return the keys that the runtime's own library reads back differently from `weights`."""

    def runtime_kernels(self, assignment: Assignment) -> tuple[str, list[str]] | None:
        """Return the kernels that the installed runtime would give the layers, with notes, if it can tell."""
        return None

    def missing_runtime(self) -> str | None:
        """Return, if the runtime is not installed, a line on how to check the result without hwqat."""
        return None

    @property
    def context(self) -> int | None:
        """The tokens that the runtime lets the model read."""
        return self.spec.context_length

    @property
    def probe_length(self) -> int:
        """The tokens that the written model is run on. A large model gets fewer, which take as long."""
        most = self.probe_tokens // (1 if self.spec.structure.parameters < 1e9 else 2)
        return min(most, self.context - 2) if self.context else most  # it must have room to answer

    def run(self, path: Path, probe: Probe) -> Predicted:
        """Run the written model in its runtime."""
        model = self.reopen(path).load_with_transformers()
        unstopped = [one for one in probe.stops if one not in listed(model.generation_config.eos_token_id)]
        name, is_narrow = f"transformers {version('transformers')}", model.dtype != torch.float32
        return Predicted(name, probe.predictions(model), unstopped, rounds_states=is_narrow)

    def judge_companions(self, weights: Weights, path: Path) -> list[str]:
        """Raise unless the companion files compute what `weights` do. Return lines for the user."""
        return []

    def write_beside(self, path: Path, context: int | None = None) -> list[str]:
        """Write what else the runtime needs to serve `context` tokens, and return lines for the user."""
        return []

    def reopen(self, folder: Path) -> ModelSource:
        return ModelSource(str(folder), self.spec.trust_remote_code)

    def write_companions(self, weights: Weights, folder: Path) -> None:
        """Add the tokenizer, the generation config and side files to a folder that has its `config.json`."""
        for name, path in self.spec.carried_files.items():
            shutil.copyfile(path, folder / name)
        if self.tokenizer is not None:
            save_tokenizer(self.tokenizer, folder)
        if self.spec.extras:
            write_extras(self.spec.extras, folder)
        # save_pretrained refuses generation configs that many published models have.
        (settings := self.generation_config(weights)).to_json_file(folder / GENERATION)
        kind, stops = type(self.spec.config), settings.eos_token_id
        rewrite(folder / "config.json", lambda entries: _without_origin(model_config(entries, kind, stops)))

    def generation_config(self, weights: Weights) -> Any:
        """Return the weights' generation config, with every token that the source stops at."""
        settings = weights.generation_config
        if self.tokenizer is None:
            return settings
        return with_stops(settings, stop_tokens(self.tokenizer, settings, self.spec.config))


class Store(Target):
    """A target whose folder can be a run's `model/`, because hwqat can open it again.

    It has the last word on the assignment, since what is trained must be what is saved.
    """

    groups_inputs: ClassVar[bool] = False
    """Whether it can hold Conv1D layers whose groups run along their inputs."""

    @abstractmethod
    def write_weights(self, weights: Weights, folder: Path) -> dict[str, int]:
        """Write `weights.items()` in one pass, as all ranks iterate it. Return the bytes of each key."""

    @abstractmethod
    def read(self, source: ModelSource) -> Weights: ...

    def scale_dtype(self, names: Collection[str]) -> torch.dtype:
        """Return the dtype of the scales, for those of the named schemes that leave it open."""
        return self.spec.dtype

    def holds_embeddings(self, layers: Collection[str]) -> bool:
        """Return whether the embedding and the head can be quantized beside these linear layers."""
        return True

    def scheme_for(self, key: str, asked: str, usual: str) -> str | None:
        """Return the scheme under `quant.scheme=asked` of a weight that no setting names. None is float."""
        return usual

    def packs_experts(self, key: str) -> bool:
        return True

    def keeps_experts(self, names: Mapping[str, str]) -> bool:
        """Return whether it holds each of these stacks of experts in the scheme of that name."""
        return all(map(self.packs_experts, names))

    def fp8_cache(self) -> Fp8Cache:
        """Return the cache that `quant.kv_cache=fp8` gives this model, or refuse that."""
        raise UserError(
            "quant.kv_cache=fp8 is vLLM's, and no format holds it beside llama.cpp's or MLX's schemes. "
            "Leave it out, or choose a scheme such as w4a16."
        )

    def expert_scheme(self, key: str, name: str | None, is_asked_for: bool) -> str | None:
        """Return the scheme that a stack of experts gets in place of `name`. None is float."""
        return name

    def weight_bytes(self, assignment: Assignment, key: str) -> int:
        structure, entry = self.spec.structure, len(key) + ENTRY_BYTES
        if key in structure.ties:
            return 0
        if key in assignment.schemes:
            matrices = 2 * structure.shapes[key][0] if key in structure.experts else 1
            return self.value_bytes(assignment, key) + matrices * MOST_PARTS * entry
        # The main scheme stands for all, since those of one budget have the same dtype of scales.
        return self.value_bytes(replace(assignment, schemes={"": assignment.main}), key) + entry

    def header_bytes(self) -> int:
        return 1024 + self.spec.extra_bytes

    def config_entries(self, assignment: Assignment | None) -> dict[str, Any]:
        """Return the entries that `config.json` gains."""
        return {"hwqat": assignment.record()} if assignment else {}

    def write(self, weights: Weights, path: Path) -> dict[str, int]:
        sizes, config = self.write_weights(weights, path), path / "config.json"
        if not config.exists():
            self.spec.skeleton().config.save_pretrained(path)
        rewrite(config, lambda entries: entries | self.config_entries(weights.assignment))
        self.write_companions(weights, path)
        return sizes

    def differences(self, weights: Weights, path: Path) -> list[str]:
        return differing_keys(weights, self.read(self.reopen(path)))


def rewrite(path: Path, change: Callable[[Entries], Entries]) -> None:
    path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2) + "\n", encoding="utf-8")


def _without_origin(entries: Entries) -> Entries:
    """Return a config without the paths that it and its parts were loaded from."""
    kept = {key: one for key, one in entries.items() if key not in ("_name_or_path", "name_or_path")}
    return {key: _without_origin(one) if isinstance(one, dict) else one for key, one in kept.items()}


def differing_keys(expected: Weights, found: Weights) -> list[str]:
    """Return the keys where a code, a scale or a float differs, as stored or as the runtime uses it."""

    def agree(key: str, ours: Weight) -> bool:
        if isinstance(ours, Tensor):
            theirs = found.load(key)
            return isinstance(theirs, Tensor) and torch.equal(theirs.to(ours.dtype), ours)
        if key in found.as_run:
            rows = found.spec.structure.layout(key).to_rows(found.as_run[key])
            return torch.equal(rows, ours.dequantize(found.spec.dtype))
        return not isinstance(theirs := found.load(key), Tensor) and ours.equals(theirs)

    meant, read = expected.activation_scales, found.activation_scales
    scales = [key for key in meant if key not in read or not torch.equal(meant[key], read[key])]
    return [key for key, weight in expected.items() if not agree(key, weight)] + scales
