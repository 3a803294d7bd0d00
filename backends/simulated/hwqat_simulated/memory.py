"""Device tensors whose bytes are in host memory, and the count of those bytes."""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TOTAL = 16 * 2**30


class Memory:
    """Each device storage holds, as `host`, the host storage that it stands for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.allocated = self.peak = 0

    def adopt(self, host: UntypedStorage) -> UntypedStorage:
        size = host.nbytes()
        storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), self.device, size)
        storage.host = host
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._release, size).atexit = False
        return storage  # type: ignore[no-any-return]

    def count_copy(self, view: Tensor) -> None:
        """Count a passing copy of a view that is larger than its storage, as Ascend and macOS 14 make one."""
        if view.nbytes > view.untyped_storage().nbytes():
            self.peak = max(self.peak, needed := self.allocated + view.nbytes)
            if needed > TOTAL:
                raise torch.OutOfMemoryError(f"{self.device} is out of memory for a copy of {view.shape}")

    def _release(self, size: int) -> None:
        self.allocated -= size

    def to_device(self, host: Tensor) -> Tensor:
        """Return a device tensor that takes over the bytes of `host`."""
        tensor: Tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
        self.repoint(tensor, host)
        return tensor

    def repoint(self, tensor: Tensor, host: Tensor) -> None:
        layout = host.storage_offset(), host.shape, host.stride()
        set_storage = torch.ops.aten.set_.source_Storage_storage_offset
        set_storage.redispatch(HOST_KERNELS, tensor, self.adopt(host.untyped_storage()), *layout)

    def host_view(self, tensor: Tensor) -> Tensor:
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        if not tensor.numel():
            return view.new_empty(tensor.shape)
        storage: Any = tensor.untyped_storage()
        return view.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())

    def patch_storage_copies(self) -> None:
        """Copy storages on the host. torch would crash asking for a C++ allocator in deepcopy and save."""
        storages: Any = UntypedStorage
        clone, cpu = storages.clone, storages.cpu
        storages.clone = lambda s: self.adopt(s.host.clone()) if s.device == self.device else clone(s)
        storages.cpu = lambda s: s.host.clone() if s.device == self.device else cpu(s)
