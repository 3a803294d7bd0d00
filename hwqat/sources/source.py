"""A Hugging Face model as the user named it: its description at once, and its weights when asked."""

import copy
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.offload import as_single_threaded
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from hwqat.errors import UserError, first_few
from hwqat.models.assignment import Assignment
from hwqat.models.spec import ModelSpec, auto_class, quiet, untied
from hwqat.models.weights import Weights
from hwqat.sources.accounting import check_none_missing, check_tensors, has_own_head, is_constant
from hwqat.sources.extras import extra_keys
from hwqat.sources.files import (
    EXTRAS_FILE,
    FORMS,
    LEGACY_TEMPLATE,
    PROCESSOR_FILES,
    read_tensors,
    side_files,
    stored_tensors,
    weight_files,
)
from hwqat.sources.foreign import NAMES, expand_rest, expanding, foreign_method, refusal
from hwqat.sources.location import Location
from hwqat.sources.processor import load_processor
from hwqat.sources.reading import reading
from hwqat.sources.saved_adapter import CONFIG, GENERATION, SavedAdapter
from hwqat.sources.unsupported import check_class, check_config

FINGERPRINT_SAMPLES = 256


class ModelSource(ModelSpec):
    """A model on disk or on the hub. Its config and structure are those with any adapter merged."""

    def __init__(
        self,
        name: str,
        trust_remote_code: bool = False,
        adapter: str | None = None,
        *,
        base: str | None = None,
        revision: str | None = None,
    ) -> None:
        """Open a model, or an adapter with its `base`. A hub model's files are checked once fetched."""
        self.named = Location.find(name, revision)
        if self.named.file(CONFIG):
            if adapter and Path(adapter).expanduser() != Path(self.named.name):
                raise UserError(f"{name} has an adapter of its own, so it cannot take {adapter} too.")
            self._adapter: SavedAdapter | None = SavedAdapter(self.named)
            self.location, self._stored = _open_base(self._adapter, base, trust_remote_code)
        elif base:
            raise UserError(f"base is for a model that is an adapter, which {name} is not. Leave it out.")
        else:
            self._adapter = SavedAdapter(Location.find(adapter, inner="adapter")) if adapter else None
            self.location, self._stored = self.named, _open(self.named, trust_remote_code)
        self.adapter = self._adapter.name if self._adapter else None
        config = self._adapter.config_when_merged(self._stored) if self._adapter else self._stored.config
        super().__init__(self.location.name, config, trust_remote_code, self.location.revision)
        self.foreign_method = foreign_method(config)
        """How another tool quantized it, if one did. It is then read as the float model."""
        if not self._adapter:
            self.outline, self.structure = self._stored.outline, self._stored.structure

    @cached_property
    def assignment(self) -> Assignment | None:
        """The schemes of its weights, or None for a float model."""
        return _read_assignment(self)

    def __str__(self) -> str:
        adapter = f" with the adapter {self._adapter.location}" if self._adapter else ""
        stored = self.assignment.main if self.assignment else str(self.dtype).removeprefix("torch.")
        facts = [f"{self.structure.parameters / 1e6:,.1f}M parameters", str(self.foreign_method or stored)]
        if self.vocabulary != self._stored.vocabulary:
            facts.append(f"vocabulary resized to {self.vocabulary:,}")
        if self.structure.ties != self._stored.structure.ties:
            facts.append("head untied")
        if self.structure.shapes.keys() != self._stored.structure.shapes.keys():
            facts.append("biases added")
        return f"{self.location}{adapter} ({', '.join(facts)})"

    @cached_property
    def tokenizer(self) -> Any:
        own = self._adapter and self._adapter.location
        at = own if own and own.file("tokenizer_config.json") else self.location
        commit = at.revision and at.revision.resolved  # or transformers would list the files of the branch
        with reading("tokenizer", at.name):
            tokenizer = AutoTokenizer.from_pretrained(
                at.name, revision=commit, trust_remote_code=self.trust_remote_code
            )
            if own and at is not own and (template := own.file("chat_template.jinja")):
                tokenizer.chat_template = template.read_text(encoding="utf-8")
            if at is not own and self.structure.towers and (template := at.file(LEGACY_TEMPLATE)):
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        # Given only a config.json, transformers makes up a tokenizer of nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{at.name} has no tokenizer. Copy tokenizer.json or tokenizer.model into it.")
        return tokenizer

    @cached_property
    def processor_files(self) -> list[Path]:
        return list(filter(None, map(self.location.file, PROCESSOR_FILES))) if self.structure.towers else []

    @cached_property
    def processor(self) -> Any:
        """The processor that turns images into the model's inputs, or None if it has none."""
        if not self.processor_files:
            return None
        options = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        with reading("processor", self.name), quiet():  # some add tokens to the tokenizer that they get
            own = copy.deepcopy(self.tokenizer)
            return load_processor(self.name, self.config, self.processor_files, tokenizer=own, **options)

    @cached_property
    def extras(self) -> dict[str, Tensor]:
        folder = self.folders[0]
        if hasattr(self.config, "hwqat") and not (folder / EXTRAS_FILE).is_file():
            return {}
        return _extras(self._stored, folder, stored_tensors(folder))

    @property
    def extra_bytes(self) -> int:
        return sum(x.nbytes + len(key) + 256 for key, x in self.extras.items()) if self._is_at_hand else 0

    @property
    def _is_at_hand(self) -> bool:
        return "folders" in vars(self) or (self.location.is_folder and bool(weight_files(Path(self.name))))

    @cached_property
    def folders(self) -> list[Path]:
        """The folders of the model and any adapter. A hub model's weights are fetched and checked first."""
        folder = self.location.fetch()
        _check_has_weights(self._stored, folder)
        if not self.location.is_folder and _check_files(self._stored, folder) is not self._stored:
            raise UserError(
                f"{self.name} stores a head of its own, though its config ties it to the embedding. "
                f"hwqat keeps both if you give it a folder: hf download {self.name} --local-dir FOLDER."
            )
        return [folder, *([self._adapter.folder] if self._adapter else [])]

    def check_folder(self) -> None:
        """Refuse a folder without weights, unless it has only a config, which still gives a plan."""
        if self.location.is_folder and set(os.listdir(self.name)) - {"config.json", "generation_config.json"}:
            _check_has_weights(self._stored, Path(self.name))

    def notes(self) -> list[str]:
        """Return notes on how a result will differ from the source. A hub model's are whole once fetched."""
        places = dict.fromkeys([self.location, *([self._adapter.location] if self._adapter else [])])
        files = [path for one in places if one.is_folder for path in side_files(Path(one.name))]
        left = [str(path) for path in files if not (self.processor_files and path.name in PROCESSOR_FILES)]
        notes = [f"Neither read nor copied: {first_few(left, 9)}."] if left else []
        if self._is_at_hand and self.extras:
            names = f"{len(self.extras)} tensors of further heads ({first_few(list(self.extras))})"
            notes.append(f"{names} are not run. A result's folder keeps them as they are stored.")
        if self.foreign_method:
            notes.append(
                f"{self.name} is stored in {NAMES[self.foreign_method]}. It is read as the float model, with "
                "its weights expanded and its activations not rounded. The original would be a better start."
            )
        return notes

    def stored_bytes(self) -> int:
        """Return the bytes of the weights as stored, or 0 for a folder that only its target can read."""
        stored = list(stored_tensors(self.folders[0]).values())
        if self.assignment or self.foreign_method:
            return sum(x.nbytes for x in stored)
        return self.structure.parameters * max(stored, key=torch.numel).itemsize

    def fingerprint(self) -> int:
        """Return a checksum that tells these weights from others, from samples spread over their files."""
        crc = 0
        for folder in self.folders:
            for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin")):
                with path.open("rb") as file:
                    for sample in range(FINGERPRINT_SAMPLES):
                        file.seek(path.stat().st_size * sample // FINGERPRINT_SAMPLES)
                        crc = zlib.crc32(file.read(4096), crc)
        return crc

    def load_with_transformers(self, dtype: torch.dtype | None = None) -> Any:
        """Load the model on the host and without any adapter, exactly as transformers does for anyone."""
        self.folders  # noqa: B018  # fetched ahead of the quiet load, so that the progress shows
        # Beside a process group, compressed-tensors would try to share out the loading among the ranks.
        with (
            reading("weights", self.name),
            _without_adapter(self.name) as name,
            quiet(),
            as_single_threaded(),
            torch.random.fork_rng([]),
        ):
            model, info = auto_class(self.config, self.trust_remote_code).from_pretrained(
                name,
                **{"config": expanding(self._stored.config)} if self.foreign_method else {},
                revision=self.location.revision,
                dtype=dtype or self.dtype,
                trust_remote_code=self.trust_remote_code,
                weights_only=True,
                use_kernels=False,  # or it swaps in kernels from the hub, which no backend answers for
                output_loading_info=True,
            )
            if self.foreign_method:
                expand_rest(model)
        check_none_missing(self.name, info["missing_keys"])
        return model

    def float_weights(self) -> Weights:
        """Return the weights, mapped from their files. One that the config's dtype would round is kept."""
        stored = {} if self.foreign_method else stored_tensors(self.folders[0])
        odd = {key: x for key, x in stored.items() if x.is_floating_point() and x.dtype != self.dtype}
        # A matrix that transformers renames cannot be put back afterwards, so then nothing is narrowed.
        is_renamed = any(x.ndim > 1 and key not in self.structure.shapes for key, x in odd.items())
        model = self.load_with_transformers(torch.float32 if is_renamed else None)
        state = model.state_dict()
        state |= {key: x for key, x in odd.items() if key in state and x.shape == state[key].shape}
        return Weights(self._stored, None, model.generation_config, state.__getitem__)

    def float_model(self, weights: Weights, dtype: torch.dtype, writable: bool = False) -> Any:
        """Assemble the float model from this model's `weights`, with any adapter merged."""
        if self._adapter:
            return self._adapter.merge(weights, self._stored, self, dtype).requires_grad_(True)
        return weights.assemble(dtype, writable).requires_grad_(True)


def _open(location: Location, trust: bool) -> ModelSpec:
    name = location.name
    with reading("config", name):
        config = AutoConfig.from_pretrained(name, revision=location.revision, trust_remote_code=trust)
        check_config(name, config)
        spec = ModelSpec(name, config, trust, location.revision)
        check_class(name, spec.outline)
        spec.structure  # noqa: B018  # what is no language model shows here
        if getattr(config, "hwqat", {}).get("along_inputs"):
            spec.structure = replace(spec.structure, along_inputs=True)
    if settings := location.file(GENERATION):
        with reading(GENERATION, name):  # transformers would take defaults in its place
            json.loads(settings.read_bytes())
    with reading("weights", name):
        if location.is_folder and weight_files(Path(name)):
            return _check_files(spec, Path(name))
    return spec


def _open_base(adapter: SavedAdapter, base: str | None, trust: bool) -> tuple[Location, ModelSpec]:
    """Open the base that the user gave, or else the model beside the adapter, or else the one it names."""
    here, named = adapter.location, adapter.config.base_model_name_or_path
    if not base and here.is_folder and here.file("config.json") and weight_files(adapter.folder):
        return here, _open(here, trust)
    remedy = "Give the float model that it was trained on as base=MODEL, or for export as --base MODEL."
    if not (base or named):
        raise UserError(f"The adapter {adapter.name} names no base. {remedy}")
    try:
        location = Location.find(base or named, None if base else adapter.config.revision)
        if location != here and location.file(CONFIG):
            raise UserError(f"{location.name} is an adapter too. Merge it with hwqat export --format float.")
        spec = _open(location, trust)
        _read_assignment(spec)  # which refuses a later format
    except UserError as error:
        if base:
            raise
        raise UserError(f"{error}\nThe adapter {adapter.name} names it as its base. {remedy}") from error
    return location, spec


def _read_assignment(spec: ModelSpec) -> Assignment | None:
    if cause := refusal(spec.name, spec.config):
        raise UserError(cause)
    return Assignment.read(spec.name, spec.config, spec.structure)


def _check_has_weights(spec: ModelSpec, folder: Path) -> None:
    with reading("weights", spec.name):
        if "target" not in getattr(spec.config, "hwqat", {}) and not weight_files(folder):
            raise FileNotFoundError(f"it has no {' or '.join(FORMS)}. Save or download it again.")


def _check_files(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Check the files against `spec`, and return it, untied if they hold a head of their own."""
    record, quantization = getattr(spec.config, "hwqat", {}), getattr(spec.config, "quantization_config", {})
    with reading("weights", spec.name):
        stored = stored_tensors(folder)
        if "target" in record or refusal(spec.name, spec.config):  # in a form that only their writer knows
            return spec
        extras = _extras(spec, folder, stored)
        check_tensors(spec, {key: x for key, x in stored.items() if key not in extras}, bool(quantization))
    if quantization or not has_own_head(spec, stored):
        return spec
    return ModelSpec(spec.name, untied(spec.config), spec.trust_remote_code, spec.revision)


def _extras(spec: ModelSpec, folder: Path, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    if (folder / EXTRAS_FILE).is_file():
        return read_tensors(folder / EXTRAS_FILE)
    return {key: x for key in extra_keys(spec.outline, stored) if not is_constant(key, x := stored[key])}


@contextmanager
def _without_adapter(name: str) -> Iterator[str]:
    """Yield the folder without its adapter. transformers would apply that, and has no option against it."""
    if not Path(name, CONFIG).is_file():
        yield name
        return
    with TemporaryDirectory() as links:
        for path in Path(name).resolve().iterdir():
            if path.name != CONFIG:
                Path(links, path.name).symlink_to(path)
        yield links
