"""Quantizing nothing twice: a weight once while it stands still, and an input once for all its readers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from hwqat.grids.reference import QuantizedActivations, QuantizedWeight

_INPUTS = WeakTensorKeyDictionary()


def shared_codes(x: Tensor, kind: str, quantize: Callable[[], QuantizedActivations]) -> QuantizedActivations:
    """The codes of this `kind` that another layer took of this very tensor, unless it has changed since."""
    if x.is_inference():  # it does not count its changes
        return quantize()
    key, codes = _INPUTS.get(x, (None, None))
    if key != (kind, x._version):
        _INPUTS[x] = _, codes = (kind, x._version), quantize()
    found: QuantizedActivations = codes
    return found


class KeptCodes:
    """Weights' codes, by layer and by whether an adapter is merged in."""

    def __init__(self) -> None:
        self.codes: dict[tuple[nn.Module, bool], QuantizedWeight] = {}
        self.last_pass = False
        """Then each is let go as soon as its layer is done."""


class KeepsCodes(nn.Module):
    kept: KeptCodes | None = None


@contextmanager
def keeping_codes(models: Iterable[nn.Module]) -> Iterator[KeptCodes]:
    """The caller vouches that no weight changes between two uses. A tensor's own count of its changes
    cannot: fused optimizers and `.data` pass it by."""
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
