"""A saved model, sharded for measuring. Its quantized layers stay as they are stored."""

from typing import Any

from torch import Tensor, nn

from hwqat.backend.plan import Plan
from hwqat.formats.compressed import loaded_weight
from hwqat.formats.source import ModelSource
from hwqat.quant.dense import use_matmul
from hwqat.quant.kernels import KernelChooser
from hwqat.quant.packed import PackedLinear
from hwqat.train.sharding import Sharding


class _StoredLinear(nn.Module):
    """FSDP can shard parameters, but not what a kernel packs of them. So each call packs anew."""

    def __init__(self, layer: Any, chooser: KernelChooser) -> None:
        super().__init__()
        self.stored = layer
        self._chooser = chooser

    def forward(self, x: Tensor) -> Tensor:
        weight = loaded_weight(self.stored, self._chooser.scheme)
        assert weight is not None
        return PackedLinear(weight, self.stored.bias, self._chooser.choose(*weight.codes.shape)).forward(x)


def load_sharded(source: ModelSource, plan: Plan, sharding: Sharding, native: bool) -> Any:
    """Computes what `source.load_for_inference` does."""
    model = source.load_stored(source.dtype).eval().requires_grad_(False)
    if source.scheme:
        chooser = KernelChooser(plan, source.scheme, native)
        for name, layer in list(model.named_modules()):
            if loaded_weight(layer, source.scheme):
                model.set_submodule(name, _StoredLinear(layer, chooser))
    use_matmul(model, plan.matmul, plan.dtype)
    wanted = {source.dtype: source.frozen_dtype(plan)}
    sharding.scatter(model, {name: wanted.get(p.dtype, p.dtype) for name, p in model.named_parameters()})
    return model
