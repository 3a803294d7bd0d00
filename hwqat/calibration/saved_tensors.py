"""What a block's forward pass saves for its backward pass."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks


def saving(block: nn.Module, original: nn.Module | None, sizes: dict[int, int]) -> saved_tensors_hooks:
    """Return a context that notes in `sizes` the bytes that a graph keeps alive, by their address.

    Given the `original` of which the block is a passing copy, it keeps no frozen weight, but copies it anew.
    """
    names = {x.untyped_storage().data_ptr(): name for name, x in block.named_parameters()}

    def pack(x: Tensor) -> Callable[[], Tensor]:
        storage = x.untyped_storage()
        name = names.get(storage.data_ptr())
        if original is not None and name and not x.requires_grad:
            stored, dtype = original.get_parameter(name).detach(), x.dtype
            view = x.shape, x.stride(), x.storage_offset()
            return lambda: stored.to(dtype, copy=True).as_strided(*view)
        if original is not None or not name:
            sizes[storage.data_ptr()] = storage.nbytes()
        return x.detach().detach  # x itself may be its node's output, which would make a cycle

    return saved_tensors_hooks(pack, lambda make: make())
