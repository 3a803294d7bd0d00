"""A Hugging Face model as the user named it: its description at once, and its weights when asked."""

import copy
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from compressed_tensors.offload import as_single_threaded
from torch import Tensor

from hwqat.errors import UserError, first_few
from hwqat.models.assignment import Assignment
from hwqat.models.spec import ModelSpec, auto_class, quiet
from hwqat.models.weights import Weights
from hwqat.output.names import LICENCES
from hwqat.output.report import Origin
from hwqat.sources import opening, side_files
from hwqat.sources.accounting import check_none_missing
from hwqat.sources.files import (
    EXTRAS_FILE,
    LEGACY_TEMPLATE,
    PROCESSOR_FILES,
    has_wrapped_names,
    stored_tensors,
    weight_files,
)
from hwqat.sources.foreign import NAMES, expand_rest, expanding, foreign_method
from hwqat.sources.generation_settings import GENERATION, listed, load_generation_config, stop_tokens
from hwqat.sources.location import Location
from hwqat.sources.origin import read_origin
from hwqat.sources.processor import load_processor
from hwqat.sources.reading import reading
from hwqat.sources.saved_adapter import CONFIG, SavedAdapter
from hwqat.sources.tokenizer import cuts_or_pads, load_tokenizer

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
        own = SavedAdapter(self.named) if self.named.file(CONFIG) else None
        if own and adapter and Path(adapter).expanduser() != Path(self.named.name):
            raise UserError(f"{name} has an adapter of its own, so it cannot take {adapter} too.")
        if base and not own:
            raise UserError(f"base is for a model that is an adapter, which {name} is not. Leave it out.")
        self._is_merged = bool(own and not base and opening.is_merged(own))
        if own and not self._is_merged:
            self._adapter: SavedAdapter | None = own
            self.location, self._stored = opening.open_base(own, base, trust_remote_code)
        else:
            given = None if own else adapter
            self._adapter = SavedAdapter(Location.find(given, inner="adapter")) if given else None
            self.location, self._stored = self.named, opening.open_model(self.named, trust_remote_code)
        self._places = [self.location]
        if self._adapter:
            opening.check_not_merged(self._adapter, self.location)
            self._places = list(dict.fromkeys([self._adapter.location, self.location]))
        self.generation_config = load_generation_config(self._places, self.location)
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
        return opening.read_assignment(self)

    @cached_property
    def origin(self) -> Origin:
        origin = read_origin(self.location, None if self.location.is_folder else self.name)
        return origin.finetuned() if self.adapter else origin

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
        own, at = self._adapter and self._adapter.location, self._tokenizer_place
        tokenizer = load_tokenizer(at, self.trust_remote_code)
        with reading("chat template", at.name):
            if own and at is not own and (template := own.file("chat_template.jinja")):
                tokenizer.chat_template = template.read_text(encoding="utf-8")
            elif at is not own and self.structure.towers and (template := at.file(LEGACY_TEMPLATE)):
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        return tokenizer

    @property
    def _tokenizer_place(self) -> Location:
        return next((one for one in self._places if one.file("tokenizer_config.json")), self.location)

    @cached_property
    def _file_names(self) -> dict[Location, list[str]]:
        return {one: side_files.file_names(one) for one in self._places}

    @cached_property
    def processor_files(self) -> list[Path]:
        return list(filter(None, map(self.location.file, PROCESSOR_FILES))) if self.structure.towers else []

    @cached_property
    def carried_files(self) -> dict[str, Path]:
        names, at = self._file_names, self._tokenizer_place
        found = side_files.matching(at, names[at], side_files.VOCABULARIES)
        for one in self._places:  # the base's come last, and win
            found |= side_files.matching(one, names[one], LICENCES) | side_files.own_code(one)
        return found | {path.name: path for path in self.processor_files}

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
        return opening.stored_extras(self._stored, folder, stored_tensors(folder))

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
        opening.check_has_weights(self._stored, folder)
        if not self.location.is_folder and opening.check_files(self._stored, folder) is not self._stored:
            raise UserError(
                f"{self.name} stores a head of its own, though its config ties it to the embedding. "
                f"hwqat keeps both if you give it a folder: hf download {self.name} --local-dir FOLDER."
            )
        return [folder, *([self._adapter.folder] if self._adapter else [])]

    @property
    def is_only_config(self) -> bool:
        return self.location.is_folder and set(os.listdir(self.name)) <= {"config.json", GENERATION}

    def check_folder(self) -> None:
        """Refuse a folder without weights, unless it has only a config, which still gives a plan."""
        if self.location.is_folder and not self.is_only_config:
            opening.check_has_weights(self._stored, Path(self.name))

    def result_notes(self) -> list[str]:
        """Return notes on the files and settings that a result will not have as the source has them."""
        if self.is_only_config:
            return []
        notes = [
            f"The result leaves out these files of {at.name}: {first_few(left, 40)}."
            for at, names in self._file_names.items()
            if (left := side_files.left_out(at, names, self.carried_files))
        ]
        stops = stop_tokens(self.tokenizer, self.generation_config, self.config)
        if added := [one for one in stops if one not in listed(self.generation_config.eos_token_id)]:
            names = " and ".join(self.tokenizer.convert_ids_to_tokens(added))
            notes.append(f"The model's answers end at {names}, which is added to the result's eos_token_id.")
        if cuts_or_pads(self._tokenizer_place):
            notes.append(
                "Its tokenizer.json was saved with truncation or padding on. The result's has neither."
            )
        return notes

    def notes(self) -> list[str]:
        """Return notes on how the weights are read. A hub model's are whole once it is fetched."""
        notes = []
        if self._is_merged:
            notes.append(f"{self.name} has its adapter merged already, so that is not applied.")
        if len(self._places) > 1 and opening.has_model(self._places[0]):
            notes.append(f"The model beside the adapter {self.adapter} is not read: {self.name} is its base.")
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
        folder = self.folders[0]  # fetched ahead of the quiet load, so that the progress shows
        kind, given = auto_class(self.config, self.trust_remote_code), dict[str, Any]()
        if self.foreign_method:
            given["config"] = expanding(self._stored.config)
        if is_renamed := has_wrapped_names(folder):
            kind = type(self._stored.outline)
            given.setdefault("config", copy.deepcopy(self._stored.config))
            given["state_dict"] = stored_tensors(folder)
        # Beside a process group, compressed-tensors would try to share out the loading among the ranks.
        with (
            reading("weights", self.name),
            _without_adapter(self.name) as name,
            quiet(),
            as_single_threaded(),
            torch.random.fork_rng([]),
        ):
            model, info = kind.from_pretrained(
                None if is_renamed else name,
                **given,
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
        return Weights(self._stored, None, self.generation_config, state.__getitem__)

    def float_model(self, weights: Weights, dtype: torch.dtype, writable: bool = False) -> Any:
        """Assemble the float model from this model's `weights`, with any adapter merged."""
        if self._adapter:
            return self._adapter.merge(weights, self._stored, self, dtype).requires_grad_(True)
        return weights.assemble(dtype, writable).requires_grad_(True)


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
