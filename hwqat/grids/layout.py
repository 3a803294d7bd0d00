"""How a weight lies in its model, and the rows that it is quantized as."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightLayout:
    """Grids quantize rows, with each group inside a row. Only this class transposes a weight to suit them."""

    shape: torch.Size
    """The shape of the model's parameter: a matrix, or a stack of experts' matrices."""
    inputs_first: bool = False
    """Whether each matrix is (in, out), as in GPT-2's Conv1D."""
    groups_outputs: bool = False
    """Whether the groups run along the outputs. transformers loads a Conv1D only if they do."""

    @property
    def features(self) -> tuple[int, int]:
        """The numbers of outputs and inputs."""
        return (self.shape[-1], self.shape[-2]) if self.inputs_first else (self.shape[-2], self.shape[-1])

    @property
    def rows_shape(self) -> tuple[int, int]:
        width = self.features[0 if self.groups_outputs else 1]
        return self.shape.numel() // width, width

    def matrix(self, weight: Tensor) -> Tensor:
        """Return a view of the parameter as (out, in), or the reverse."""
        return weight.mT if self.inputs_first else weight

    def to_rows(self, weight: Tensor) -> Tensor:
        """Return the parameter's rows for a grid. The matrices of a stack lie one below the other."""
        return (weight if self.groups_outputs else self.matrix(weight)).flatten(0, -2)

    def from_rows(self, rows: Tensor) -> Tensor:
        """Return a view of those rows in the parameter's layout."""
        matrices = rows.view(*self.shape[:-2], -1, rows.shape[1])
        return matrices if self.groups_outputs else self.matrix(matrices)
