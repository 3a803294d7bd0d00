"""A real torch device, in the PrivateUse1 slot, whose operators run on the host.

It rests on torch's experimental support for Python backends. A process has one such slot, and
nothing undoes the registration.
"""

import re
from collections.abc import Callable, Collection
from fnmatch import translate
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from hwqat_simulated import work
from hwqat_simulated.device_module import DeviceModule
from hwqat_simulated.memory import HOST_KERNELS, Memory

KEY = "PrivateUse1"
# These only rewrite sizes and strides, so the host's kernels serve device tensors as they are.
LAYOUT_OPS = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
)
HOST_INDEX_OPS = ("index", "index_put_", "_index_put_impl_")  # hardware takes their indices from the host
AUTOCAST_DOWN = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
AUTOCAST_UP = ("cross_entropy_loss", "nll_loss", "kl_div", "layer_norm", "logsumexp")

_registrations: list[torch.library.Library] = []  # a Library unregisters its kernels when it is freed


class SimulatedDevice:
    """Registers the device `device_type:0`. Mixing its tensors with the host's fails, and so does float64.

    `product` is the device's name and `properties` join those of `get_device_properties`. The aten
    operators in `missing_ops`, such as `_fused_adamw_`, raise as they would on a device without them.
    A name stands for its in-place form too, and may have wildcards. `missing_dtypes` fail like float64.
    """

    def __init__(
        self,
        device_type: str,
        product: str,
        *,
        missing_ops: Collection[str] = (),
        missing_dtypes: Collection[torch.dtype] = (),
        **properties: object,
    ) -> None:
        self.module = DeviceModule(device_type, f"simulated {product}", properties)
        _setup_privateuseone_for_python_backend(device_type, self.module)
        self.device = torch.device(device_type, 0)
        self._missing_ops = re.compile("|".join(translate(one.rstrip("_")) for one in missing_ops))
        self._missing_dtypes = {torch.float64, *missing_dtypes}
        self._memory = self.module.memory = Memory(self.device)
        self._memory.patch_storage_copies()
        self._aten, self._any = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
        _registrations.extend((self._aten, self._any))
        self._register_operators()
        self._register_autocast()

    def kernel(self, function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        """Make a function of host tensors into one of device tensors, to stand in for a vendor's kernel."""

        def launch(*args: Any, **kwargs: Any) -> Any:
            work.record("launches", name or getattr(function, "__name__", "kernel"))
            return self._on_host(function, *args, **kwargs)

        return launch

    def implement(self, operator: str, function: Callable[..., Any]) -> None:
        """Run `function`, on host tensors, for the aten `operator` of this device."""
        self._aten.impl(operator, self.kernel(function, operator), KEY)

    def _on_host(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = _HostCall(function, self._memory, self._missing_dtypes)
        result = function(*call.lower(args), **{name: call.lower(value) for name, value in kwargs.items()})
        for tensor, view in call.views.values():
            if tensor.shape != view.shape:  # an out= argument was resized
                self._memory.repoint(tensor, view)
        return call.lift(result)

    def _run_operator(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        if self._missing_ops.fullmatch(name.rstrip("_")):
            raise NotImplementedError(f"aten::{name} is not implemented for {self.device.type}")
        if name in HOST_INDEX_OPS:
            indices = [index if index is None else index.to(self.device) for index in args[1]]
            args = args[0], indices, *args[2:]
        is_skipped = work.record_operator(operator, args, kwargs)
        if _takes_a_number_for_a_tensor(operator, args):
            operator = operator.overloadpacket  # which picks the overload for scalars
        if is_skipped:
            operator = partial(work.without_arithmetic, operator)
        elif widening := WIDENED.get(name):
            operator = partial(widening, operator)
        return self._on_host(operator, *args, **kwargs)

    def _copy(self, source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
        source_view, target_view = (t if t.is_cpu else self._memory.host_view(t) for t in (source, target))
        work.record("waits" if target.is_cpu else "uploads" if source.is_cpu else "launches", "copy_")
        if target.is_cpu or not work.is_skipped(target):
            target_view.copy_(source_view)
        return target

    def _register_operators(self) -> None:
        self._any.fallback(self._run_operator, KEY)
        self._aten.impl("_copy_from", self._copy, KEY)
        # torch sends the convolutions of a device that it does not know to these two.
        self.implement("convolution_overrideable", torch.convolution)
        self.implement("convolution_backward_overrideable", _convolution_backward)
        for name in LAYOUT_OPS:
            self._aten.impl(name, partial(_operator(name).redispatch, HOST_KERNELS), KEY)
        # A composite kernel wins over the fallback, and would take several trips to the host for one.
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        composites = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
        for qualified in torch._C._dispatch_get_all_op_names():
            library, _, name = qualified.partition("::")
            if library != "aten" or name in LAYOUT_OPS or not has_kernel(qualified, "CPU"):
                continue
            if any(has_kernel(qualified, key) for key in composites) and not _operator(name).is_view:
                self._aten.impl(name, partial(self._run_operator, _operator(name)), KEY)
        # Without this, Module.to makes new parameters and so unties tied weights.
        for key in (KEY, f"Autograd{KEY}"):
            self._aten.impl("_has_compatible_shallow_copy_type", _are_plain, key)

    def _register_autocast(self) -> None:
        self._any.fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
        for name in AUTOCAST_DOWN + AUTOCAST_UP:
            self._aten.impl(name, partial(self._autocast, name), f"Autocast{KEY}")

    def _autocast(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        dtype = torch.float32 if name in AUTOCAST_UP else torch.get_autocast_dtype(self.device.type)

        def cast(value: Any) -> Any:
            return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

        with torch.autocast(self.device.type, enabled=False):
            return _operator(name)(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})


class _HostCall:
    """Takes one call's arguments to the host and its results back, refusing what hardware refuses."""

    def __init__(
        self, function: Callable[..., Any], memory: Memory, missing: Collection[torch.dtype]
    ) -> None:
        self._function = function
        self._missing = missing
        self._memory = memory
        self.views: dict[int, tuple[Tensor, Tensor]] = {}  # each tensor and its view, by the view's id

    def lower(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                view = self._memory.host_view(value)
                self._memory.count_copy(view)
                self.views[id(view)] = value, view
                return view
            if value.dim():  # hardware too accepts a host scalar
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{self._memory.device} and cpu, in {self._function}"
                )
        elif isinstance(value, (list, tuple)):
            return [self.lower(item) for item in value]
        elif isinstance(value, torch.device):
            return torch.device("cpu")
        return value

    def lift(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)([self.lift(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        if value.dtype in self._missing:
            name = str(value.dtype).removeprefix("torch.")
            raise RuntimeError(f"{self._memory.device} does not support {name}, in {self._function}")
        return self.views[id(value)][0] if id(value) in self.views else self._memory.to_device(value)


def _in_fp32(step: Any, /, *lists: list[Tensor], **settings: Any) -> None:
    """Step in fp32. The host's fused SGD leaves most bf16 weights alone, which is not the device's fault."""
    wide = [[tensor.float() for tensor in tensors] for tensors in lists]
    step(*wide, **settings)
    for tensors, results in zip(lists, wide, strict=True):
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)


def _counting(histc: Any, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Count integers as floats. Unlike the accelerators, the host has no histogram of them."""
    return histc(values.float(), *args, **kwargs).to(values.dtype)


WIDENED: dict[str, Callable[..., Any]] = {"_fused_sgd_": _in_fp32, "histc": _counting}


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    return torch.ops.aten.convolution_backward(gradient, x, weight, [gradient.shape[1]], *settings)


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _takes_a_number_for_a_tensor(operator: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a number stands for a tensor, as in `x % 2`, where C++ unwraps it for Python."""
    given = zip(args, operator._schema.arguments, strict=False)
    return any(isinstance(x, int | float) and isinstance(one.type, torch.TensorType) for x, one in given)


def _are_plain(*tensors: Tensor) -> bool:
    return all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
