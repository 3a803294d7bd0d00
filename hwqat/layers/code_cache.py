"""Quantizing nothing twice: a weight once while it stands still, and an input once for all its readers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from hwqat.grids.tensors import QuantizedWeight
from hwqat.kernels.layer_kernels import Input, LayerKernels
from hwqat.layers.dense import rows

_INPUTS = WeakTensorKeyDictionary()


def encoded_input(x: Tensor, kernels: LayerKernels, scale: Tensor | None) -> Input:
    """Return the rounded input. The layers that read one tensor, and round it alike, share the result.

    Their stored scales need no comparing, since calibration gives such layers the same one.
    """
    if x.is_inference() or not kernels.activations:  # in inference mode a tensor does not count its changes
        return kernels.encode_input(rows(x.detach()), scale)
    wanted = kernels.activations, kernels.dtype, x._version
    key, codes = _INPUTS.get(x, (None, None))
    if key != wanted:
        _INPUTS[x] = _, codes = wanted, kernels.encode_input(rows(x.detach()), scale)
    found: Input = codes
    return found


class KeptCodes:
    """Weights' codes, by layer and by whether an adapter is merged in."""

    def __init__(self) -> None:
        self.codes: dict[tuple[nn.Module, bool], QuantizedWeight] = {}
        self.last_pass = False  # if so, each is let go as soon as its layer is done


class KeepsCodes(nn.Module):
    kept: KeptCodes | None = None


@contextmanager
def keeping_codes(models: Iterable[nn.Module]) -> Iterator[KeptCodes]:
    """Quantize each weight only once inside this block, in which the caller must change no weight.

    A tensor's own count of its changes cannot tell, since fused optimizers and `.data` pass it by.
    """
    layers = [layer for model in models for layer in model.modules() if isinstance(layer, KeepsCodes)]
    kept = KeptCodes()
    for layer in layers:
        vars(layer)["kept"] = kept  # quicker than a module's own setattr
    try:
        yield kept
    finally:
        kept.codes.clear()
        for layer in layers:
            vars(layer)["kept"] = None
