"""All that describes a model but its weights."""

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM

from hwqat.models.structure import ModelStructure
from hwqat.output.report import Origin

# Some wrappers have a causal class too, which leaves their towers out.
AUTO_CLASSES = AutoModelForImageTextToText, AutoModelForCausalLM, AutoModelForMultimodalLM
CONTEXT_KEYS = "max_sequence_length", "max_seq_len", "max_seq_length", "model_max_length"


class ModelSpec:
    generation_config: Any = None
    """As its files give it, if it has files."""

    def __init__(self, name: str, config: Any, trust_remote_code: bool, revision: str | None = None) -> None:
        self.name = name
        self.config = config
        self.trust_remote_code = trust_remote_code
        self.revision = revision  # of the hub repository, which may hold the model's code
        self.dtype: torch.dtype = config.dtype or torch.float32
        self.context_length: int | None = _context_length(config.get_text_config())

    @cached_property
    def structure(self) -> ModelStructure:
        return ModelStructure.of(self.outline)

    @cached_property
    def outline(self) -> Any:
        """One shared `skeleton`, for those who only look at it."""
        return self.skeleton()

    @cached_property
    def origin(self) -> Origin:
        return Origin(name="model")

    @property
    def vocabulary(self) -> int:
        return self.structure.shapes[f"{self.structure.embedding}.weight"][0]

    @property
    def extras(self) -> dict[str, Tensor]:
        """Further heads, which the model's files hold and transformers does not build. Results keep them."""
        return {}

    @property
    def extra_bytes(self) -> int:
        """The bytes of the `extras`, as far as that is known without a download."""
        return 0

    @property
    def processor_files(self) -> list[Path]:
        return []

    @property
    def carried_files(self) -> dict[str, Path]:
        """The files that a result's folder gets as they are, by name."""
        return {}

    def skeleton(self) -> Any:
        """Build the float model on the meta device."""
        with torch.device("meta"), _Undrawn():
            return self._build(self.dtype)

    def without_weights(self, dtype: torch.dtype) -> Any:
        """Build the model without weights, but with the buffers that no file holds, such as rotary ones."""
        with init_empty_weights(include_buffers=False), torch.random.fork_rng([]), quiet(), _Undrawn():
            return self._build(dtype)

    def _build(self, dtype: torch.dtype) -> Any:
        config = copy.deepcopy(self.config)
        for entry in ("quantization_config", "hwqat"):
            vars(config).pop(entry, None)
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": self.trust_remote_code}
        auto = auto_class(config, self.trust_remote_code)
        code = getattr(config, "auto_map", {}).get(auto.__name__)
        if self.trust_remote_code and self.revision and code and "--" not in code:  # in this repository
            options["code_revision"] = self.revision
        return auto.from_config(config, **options)


class _Undrawn(TorchFunctionMode):
    """Skips filling meta tensors at random, which is half the time that building a model takes."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, nn.init.kaiming_uniform_) and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def _context_length(config: Any) -> int | None:
    """Return how many tokens the model can read, which scaled rotary embeddings raise past its positions."""
    stated = next(filter(None, (getattr(config, key, None) for key in CONTEXT_KEYS)), None)
    if not (positions := getattr(config, "max_position_embeddings", None)):
        return stated
    rope = getattr(config, "rope_parameters", None) or {}  # Gemma's are by layer, and its positions whole
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    if kind == "yarn":
        return int(max(positions, factor * rope.get("original_max_position_embeddings", positions)))
    return int(max(positions, stated or factor * positions) if kind in ("linear", "dynamic") else positions)


def auto_class(config: Any, trust_remote_code: bool = False) -> Any:
    """Return the auto class that builds the whole model."""
    own = [auto for auto in AUTO_CLASSES if auto.__name__ in getattr(config, "auto_map", {})]
    known = [auto for auto in AUTO_CLASSES if type(config) in auto._model_mapping]
    return next(iter([*own, *known] if trust_remote_code else [*known, *own]), AutoModelForCausalLM)


def untied(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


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
