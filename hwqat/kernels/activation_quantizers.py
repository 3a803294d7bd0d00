"""How a layer's input is rounded. Training, calibration and measuring all round through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from hwqat.backend.hook_results import QuantKernels
from hwqat.grids.activations import fake_quantize_blocks, quantize_activations
from hwqat.grids.input_groups import fake_quantize_groups
from hwqat.grids.scheme import Scheme
from hwqat.grids.tensors import QuantizedActivations


@dataclass(frozen=True)
class ActivationQuantizer(ABC):
    """A way to round inputs. Equal ones give the same codes, which layers of one input can share."""

    name: ClassVar[str]

    @abstractmethod
    def __call__(
        self, x: Tensor, native: QuantKernels, dtype: torch.dtype, scale: Tensor | None = None
    ) -> QuantizedActivations | Tensor:
        """Round (tokens, in) values. Return codes if a kernel could multiply them, or else floats.

        `scale` is the one that the layer stores for its inputs, if it does.
        """

    @staticmethod
    def of(scheme: Scheme) -> "ActivationQuantizer | None":
        """Return the way that follows from the scheme, and so is never recorded."""
        by_token, in_groups = scheme.activations, scheme.input_groups
        return PerToken(by_token, scheme) if by_token else InGroups(in_groups, scheme) if in_groups else None

    def record(self) -> dict[str, Any]:
        """Return its entry in a saved model's config."""
        return {"name": self.name, **asdict(self)}

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "ActivationQuantizer":
        return SAVED[record["name"]](**{key: value for key, value in record.items() if key != "name"})


@dataclass(frozen=True)
class PerToken(ActivationQuantizer):
    """Rounds to 8 bits over each token's range."""

    kind: str
    scheme: Scheme = field(compare=False)

    def __call__(
        self, x: Tensor, native: QuantKernels, dtype: torch.dtype, scale: Tensor | None = None
    ) -> QuantizedActivations:
        kernel = native.quantize_activations
        return kernel(x) if kernel else quantize_activations(x, self.scheme)


@dataclass(frozen=True)
class InGroups(ActivationQuantizer):
    """Rounds to FP4 or FP8 over the range of each group of a token's values."""

    kind: str
    scheme: Scheme = field(compare=False)

    def __call__(
        self, x: Tensor, native: QuantKernels, dtype: torch.dtype, scale: Tensor | None = None
    ) -> Tensor:
        if kernel := native.fake_quantize_groups:
            return kernel(x.contiguous(), None if scale is None else scale.detach().float())
        return fake_quantize_groups(x, self.scheme, scale, dtype)


@dataclass(frozen=True)
class Int8Blocks(ActivationQuantizer):
    """Rounds to int8 in blocks of `size` values, as llama.cpp does before each quantized product."""

    name = "int8-blocks"
    size: int

    def __call__(
        self, x: Tensor, native: QuantKernels, dtype: torch.dtype, scale: Tensor | None = None
    ) -> Tensor:
        kernel = native.fake_quantize_blocks
        return kernel(x.contiguous(), self.size) if kernel else fake_quantize_blocks(x, self.size, dtype)


SAVED: dict[str, type[ActivationQuantizer]] = {kind.name: kind for kind in [Int8Blocks]}
