"""Triton's kernels on the simulated device, through Triton's interpreter."""

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy

from hwqat_simulated import work
from hwqat_simulated.device import SimulatedDevice


def interpret_triton(device: SimulatedDevice) -> None:
    """Make every Triton kernel take the device's tensors, if Triton is installed."""
    if not find_spec("triton"):
        return
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from triton.runtime import interpreter

    run = interpreter.InterpretedFunction.run

    def launch(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
        def on_host(*args: Any, **kwargs: Any) -> None:
            if not work.is_skipped(args, kwargs):
                run(kernel, *args, grid=grid, **kwargs)

        device.kernel(on_host, kernel.__name__)(*args, **kwargs)

    interpreter.InterpretedFunction.run = launch
    _spare_idle_work(interpreter)
    _hasten_bf16_casts(interpreter)


def _spare_idle_work(interpreter: Any) -> None:
    """Leave out two things that take much of the interpreter's time, and have no effect."""
    # Outside its debug mode, it works out whether each integer overflows and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # At each call of a kernel's helper it patches the language again, which the first call has done already.
    call, called = interpreter.InterpretedFunction.__call__, set()

    def call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn in called:
            return helper.rewrite()(*args, **kwargs)
        called.add(helper.fn)
        return call(helper, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_helper


def _hasten_bf16_casts(interpreter: Any) -> None:
    """Cast between bf16 and fp32 by a shift. The interpreter too truncates, but in some thirty passes."""
    convert = interpreter._convert_float

    def shifted(x: Any, source: Any, target: Any, rounding: object) -> Any:
        if source.is_bf16() and target.is_fp32():
            return x.astype(numpy.uint32) << 16
        if source.is_fp32() and target.is_bf16() and rounding is None:
            return (x.view(numpy.uint32) >> 16).astype(numpy.uint16)
        return convert(x, source, target, rounding)

    interpreter._convert_float = shifted
