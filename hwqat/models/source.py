"""A Hugging Face model as the user named it: its description at once, and its files when asked."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.offload import as_single_threaded
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hwqat.errors import UserError, first_few
from hwqat.models.assignment import Assignment
from hwqat.models.files import fetch, stored_tensors
from hwqat.models.spec import ModelSpec, quiet
from hwqat.models.weights import Weights

FINGERPRINT_SAMPLES = 256


class ModelSource(ModelSpec):
    def __init__(self, name: str, trust_remote_code: bool = False, adapter: str | None = None) -> None:
        self.name = _locate(name)
        self.adapter = adapter and _locate(adapter, "adapter")
        adapter_config = Path(self.name, "adapter_config.json")
        with self._reading("config"):
            if adapter_config.is_file():
                if self.adapter not in (None, self.name):
                    raise UserError(f"{name} has an adapter of its own, so it cannot take {adapter} too.")
                self.adapter = self.name
                if not Path(self.name, "config.json").is_file():
                    self.name = _locate(json.loads(adapter_config.read_bytes())["base_model_name_or_path"])
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=trust_remote_code)
            super().__init__(self.name, config, trust_remote_code)
            self.structure  # noqa: B018  # what is no causal language model shows here

    @cached_property
    def assignment(self) -> Assignment | None:
        """None for a float model."""
        return Assignment.read(self.name, self.config, self.structure)

    def __str__(self) -> str:
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        stored = self.assignment.main if self.assignment else str(self.dtype).removeprefix("torch.")
        return f"{self.name}{adapter} ({self.structure.parameters / 1e6:,.1f}M parameters, {stored})"

    @cached_property
    def tokenizer(self) -> Any:
        own = self.adapter and Path(self.adapter, "tokenizer_config.json").is_file()
        with self._reading("tokenizer"):
            name = self.adapter if own else self.name
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=self.trust_remote_code)
        # Given only a config.json, transformers makes up a tokenizer of nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{self.name} has no tokenizer. Copy tokenizer.json or tokenizer.model into it.")
        return tokenizer

    @cached_property
    def folders(self) -> list[Path]:
        """The model's, and any adapter's. A hub name's weights are fetched first."""
        with self._reading("weights"):
            return [fetch(name) for name in (self.name, self.adapter) if name]

    def fingerprint(self) -> int:
        """Tells these weights from others wherever they lie, by samples spread over their files."""
        crc = 0
        for folder in self.folders:
            for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin")):
                with path.open("rb") as file:
                    for sample in range(FINGERPRINT_SAMPLES):
                        file.seek(path.stat().st_size * sample // FINGERPRINT_SAMPLES)
                        crc = zlib.crc32(file.read(4096), crc)
        return crc

    def load_with_transformers(self, dtype: torch.dtype | None = None) -> Any:
        """On the host, exactly as transformers loads it for anyone."""
        self.folders  # noqa: B018  # fetched ahead of the quiet load, so that the progress shows
        # Beside a process group, compressed-tensors would try to share out the loading among the ranks.
        with self._reading("weights"), quiet(), as_single_threaded(), torch.random.fork_rng([]):
            model, info = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype or self.dtype,
                trust_remote_code=self.trust_remote_code,
                weights_only=True,
                use_kernels=False,  # or it swaps in kernels from the hub, which no backend answers for
                output_loading_info=True,
            )
        if missing := sorted(info["missing_keys"]):
            raise UserError(f"{self.name} lacks {len(missing)} of its weights ({first_few(missing)}).")
        return model

    def float_weights(self) -> Weights:
        """They stay mapped from their files. One that the config's dtype would round is left as stored."""
        with self._reading("weights"):
            stored = stored_tensors(self.folders[0])
        odd = {key: x for key, x in stored.items() if x.is_floating_point() and x.dtype != self.dtype}
        # A matrix that transformers renames cannot be put back afterwards, so then nothing is narrowed.
        is_renamed = any(x.ndim > 1 and key not in self.structure.shapes for key, x in odd.items())
        model = self.load_with_transformers(torch.float32 if is_renamed else None)
        state = model.state_dict()
        if self.adapter == self.name:  # transformers has wrapped the layers in the folder's own adapter
            state = {key.replace(".base_layer.", "."): x for key, x in state.items()}
        state |= {key: x for key, x in odd.items() if key in state and x.shape == state[key].shape}
        return Weights(self, None, model.generation_config, state.__getitem__)

    def float_model(self, weights: Weights, dtype: torch.dtype, writable: bool = False) -> Any:
        """From this model's `weights`, with any adapter merged."""
        model = weights.assemble(dtype, writable or bool(self.adapter))
        if self.adapter:
            with self._reading(f"adapter {self.adapter}"):
                model = PeftModel.from_pretrained(model, self.adapter, torch_device="cpu").merge_and_unload()
            vars(model).pop("peft_config", None)
        return model.requires_grad_(True)

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:  # the libraries raise a dozen types for a damaged or foreign folder
            cause = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
            if "trust_remote_code" in str(error):
                cause = "it needs to run Python code of its own. If you trust it, set trust_remote_code=true."
            elif "Unrecognized configuration class" in cause:
                cause = f"{self.config.model_type} is not a causal language model."
            elif "Weights only load failed" in cause:
                cause = "its .bin file holds more than tensors, and hwqat never unpickles code."
            raise UserError(f"Cannot read the {part} of {self.name}: {cause}") from error


def _locate(name: str, inner: str = "model") -> str:
    """A folder or a hub name. A run's output folder stands for the model in it."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        is_run = (path / inner).is_dir() and not (path / "config.json").exists()
        return str(path / inner if is_run else path)
    if path.exists():
        raise UserError(f"{name} is a file. Give the folder that holds config.json and the weights.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or ("/" in name and path.parent.is_dir()):
        raise UserError(f"There is no {inner} folder {name}.")
    return name
