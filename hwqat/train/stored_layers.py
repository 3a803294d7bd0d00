"""A saved model, sharded for measuring. Its quantized layers stay as they are stored."""

from typing import Any

from torch import Tensor, nn

from hwqat.grids.schemes import Scheme
from hwqat.kernels.device import Plan
from hwqat.kernels.layer_kernels import KernelChooser
from hwqat.kernels.layer_trials import FOR_INFERENCE
from hwqat.layers.fused import use_kernels
from hwqat.layers.packed import PackedLinear
from hwqat.models.source import ModelSource
from hwqat.targets.compressed_tensors.layout import expand_layers, loaded_layers, read_tensors
from hwqat.train.fsdp import Sharding


class _StoredLinear(nn.Module):
    """FSDP can shard parameters, but not what a kernel packs of them. So each call packs anew."""

    def __init__(self, layer: Any, scheme: Scheme, chooser: KernelChooser) -> None:
        super().__init__()
        self.stored = layer
        self._scheme = scheme
        self._chooser = chooser

    def forward(self, x: Tensor) -> Tensor:
        # Not state_dict(), at which FSDP shards the parameters again.
        weight = read_tensors(dict(self.stored.named_parameters()), self._scheme)
        kernels = self._chooser.choose(self._scheme, *weight.codes.shape)
        return PackedLinear(weight, self.stored.bias, kernels).forward(x)


def load_sharded(source: ModelSource, plan: Plan, sharding: Sharding, native: bool) -> Any:
    """Computes what `source.load_for_inference` does."""
    model, chooser = (
        source.load_stored(source.dtype).eval().requires_grad_(False),
        KernelChooser(plan, native, FOR_INFERENCE),
    )
    expand_layers(model, loaded_layers(model, source.schemes, "vocabulary"), source.frozen_dtype(plan))
    for name, coded in loaded_layers(model, source.schemes):
        model.set_submodule(name, _StoredLinear(model.get_submodule(name), coded.scheme, chooser))
    use_kernels(model, plan)
    wanted = {source.dtype: source.frozen_dtype(plan)}
    sharding.scatter(model, {name: wanted.get(p.dtype, p.dtype) for name, p in model.named_parameters()})
    return model
