"""A Hugging Face model as the user named it: its description at once, its weights when asked."""

import copy
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.offload import as_single_threaded
from peft import PeftModel
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hwqat.errors import UserError, first_few
from hwqat.kernels.device import Plan
from hwqat.kernels.layer_kernels import KernelChooser
from hwqat.kernels.layer_trials import FOR_INFERENCE
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedEmbedding, PackedHead, PackedLinear
from hwqat.targets.compressed_tensors.layout import expand_layers, loaded_layers, stored_schemes

FINGERPRINT_SAMPLES = 256


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the libraries' progress bars and load reports; `ModelSource` raises on what matters in them."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class ModelSource:
    def __init__(self, name: str, trust_remote_code: bool = False, adapter: str | None = None) -> None:
        self.name = _locate(name)
        self.adapter = adapter and _locate(adapter, "adapter")
        self._trust = trust_remote_code
        adapter_config = Path(self.name, "adapter_config.json")
        with self._reading("config"):
            if adapter_config.is_file() and not Path(self.name, "config.json").is_file():
                self.adapter = self.name
                self.name = _locate(json.loads(adapter_config.read_bytes())["base_model_name_or_path"])
            self.config = AutoConfig.from_pretrained(self.name, trust_remote_code=trust_remote_code)
        self.dtype: torch.dtype = self.config.dtype or torch.float32
        self.schemes = stored_schemes(self.name, self.config)
        self.scheme = self.schemes.main if self.schemes else None
        text = self.config.get_text_config()
        self.context: int | None = getattr(text, "max_position_embeddings", None)
        skeleton = self.skeleton()
        self.vocabulary: int = skeleton.get_input_embeddings().weight.shape[0]
        self.parameters: int = skeleton.num_parameters()

    def __str__(self) -> str:
        adapter = f" with the adapter {self.adapter}" if self.adapter else ""
        stored = self.scheme or str(self.dtype).removeprefix("torch.")
        return f"{self.name}{adapter} ({self.parameters / 1e6:,.1f}M parameters, {stored})"

    @cached_property
    def tokenizer(self) -> Any:
        own = self.adapter and Path(self.adapter, "tokenizer_config.json").is_file()
        with self._reading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.adapter if own else self.name, trust_remote_code=self._trust
            )
        # Given only a config.json, transformers makes up a tokenizer of nothing but special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{self.name} has no tokenizer. Copy tokenizer.json or tokenizer.model into it.")
        return tokenizer

    def skeleton(self) -> Any:
        """The float model without weights, on the meta device."""
        config = copy.deepcopy(self.config)
        _forget_quantization(config)
        with self._reading("config"), torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=self._trust)

    def fingerprint(self) -> int:
        """Tells these weights from others wherever they lie, by samples spread over their files."""
        crc = 0
        for name in filter(None, (self.name, self.adapter)):
            folder = Path(name)
            if not folder.is_dir():
                self.load_stored(self.dtype)  # fetches them, in whichever files they come
                config = "config.json" if name == self.name else "adapter_config.json"
                folder = Path(transformers.utils.cached_file(name, config)).parent
            for path in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin")):
                with path.open("rb") as file:
                    for sample in range(FINGERPRINT_SAMPLES):
                        file.seek(path.stat().st_size * sample // FINGERPRINT_SAMPLES)
                        crc = zlib.crc32(file.read(4096), crc)
        return crc

    def frozen_dtype(self, plan: Plan) -> torch.dtype:
        """For weights that are not trained: the compute dtype if that loses nothing."""
        return plan.dtype if self.dtype == plan.dtype else torch.float32

    def load_stored(self, dtype: torch.dtype) -> Any:
        """On the host, exactly as transformers loads it for anyone."""
        if not Path(self.name).is_dir():
            self._download()
        return self._load(self.name, dtype)

    def load_folder(self, folder: Path) -> Any:
        """What transformers makes of an export of this model."""
        return self._load(str(folder), "auto")

    def folder(self) -> Path:
        """Where the config lies, and the weights once they are fetched."""
        return Path(transformers.utils.cached_file(self.name, "config.json")).parent

    def _load(self, name: str, dtype: torch.dtype | str) -> Any:
        # Beside a process group, compressed-tensors would try to share out the loading among the ranks.
        with self._reading("weights"), quiet(), as_single_threaded():
            model, info = AutoModelForCausalLM.from_pretrained(
                name,
                dtype=dtype,
                trust_remote_code=self._trust,
                weights_only=True,
                use_kernels=False,  # or it swaps in kernels from the hub, which no backend answers for
                output_loading_info=True,
            )
        if missing := sorted(info["missing_keys"]):
            raise UserError(f"{name} lacks {len(missing)} of its weights ({first_few(missing)}).")
        if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
            compressor.remove_decompression_hook(model)  # or its first forward pass would expand every layer
        return model

    def load_float(self, dtype: torch.dtype) -> Any:
        """On the host, with any packed layers expanded and any adapter merged."""
        model = self.load_stored(dtype)
        if self.scheme:
            expand_layers(model, loaded_layers(model, self.schemes), dtype)
            _forget_quantization(model.config)
            for attribute in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(model).pop(attribute, None)
        if self.adapter:
            with self._reading(f"adapter {self.adapter}"):
                model = PeftModel.from_pretrained(model, self.adapter, torch_device="cpu").merge_and_unload()
            vars(model).pop("peft_config", None)
        return model.requires_grad_(True)

    def load_for_inference(self, plan: Plan, native: bool = True) -> Any:
        """On the plan's device. Quantized layers stay packed, unless an adapter must be merged into them."""
        dtype = self.frozen_dtype(plan)
        if self.scheme and not self.adapter:
            model, chooser = self.load_stored(dtype), KernelChooser(plan, native, FOR_INFERENCE)
            self._pack_vocabulary(model, chooser, plan)
            for name, coded in loaded_layers(model, self.schemes):
                kernels, bias = (
                    chooser.choose(coded.scheme, *coded.weight.codes.shape),
                    model.get_submodule(name).bias,
                )
                model.set_submodule(name, PackedLinear(coded.weight.to(plan.device), bias, kernels))
        else:
            model = self.load_float(dtype)
        use_kernels(model, plan)
        return model.to(plan.device).eval().requires_grad_(False)

    def _pack_vocabulary(self, model: Any, chooser: KernelChooser, plan: Plan) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        layers, dtype = loaded_layers(model, self.schemes, "vocabulary"), self.frozen_dtype(plan)
        if type(embedding) is not nn.Embedding:  # it has code of its own, such as a scale
            expand_layers(model, layers, dtype)
            return
        is_tied, table = embedding.weight is head.weight, None
        for name, coded in layers:
            table = table if is_tied and table else coded.weight.to(plan.device)
            # Otherwise tie_weights, which lm-eval calls, would look for the parameter.
            model.config.tie_word_embeddings = False
            if model.get_submodule(name) is embedding:
                model.set_submodule(name, PackedEmbedding(table, dtype))
            else:
                kernels = chooser.choose(coded.scheme, *table.codes.shape)
                model.set_submodule(name, PackedHead(table, head.bias, kernels))

    def _download(self) -> None:
        """Fetch the usual weights file ahead of the quiet load, so that its progress shows."""
        with self._reading("weights"):
            find = transformers.utils.cached_file
            if not find(self.name, "model.safetensors", _raise_exceptions_for_missing_entries=False) and (
                index := find(
                    self.name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
                )
            ):
                transformers.utils.hub.get_checkpoint_shard_files(self.name, index)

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


def _forget_quantization(config: Any) -> None:
    for entry in ("quantization_config", "hwqat"):
        vars(config).pop(entry, None)
