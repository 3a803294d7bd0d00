"""The pinned device's answers to hwqat's hooks. It computes on the CPU until you name your device type.

Only the first two hooks are required. `hwqat backends show pinned` lists them all.
"""

import torch

from hwqat.plugin import BackendInfo, Capabilities, Probe, fused_step_works, hookimpl


@hookimpl
def hwqat_backend_info() -> BackendInfo:
    return BackendInfo(
        name="pinned",
        device_type="cpu",  # what torch.device calls your device
        api_version=1,
        priority=0,  # above 10, `--device auto` prefers it to the CPU
        install_hint="Install the pinned driver.",
    )


@hookimpl
def hwqat_probe() -> Probe:
    # Import your torch extension here. Without it or a device, return Probe(reason=..., remedy=...).
    return Probe(devices=("pinned on the CPU",))


@hookimpl
def hwqat_capabilities() -> Capabilities:
    return Capabilities(dtypes=("fp32", "bf16"), fast_dtypes=("fp32",))


@hookimpl
def hwqat_fused_optimizer(optimizer: str, dtype: torch.dtype, device: torch.device) -> bool:
    return fused_step_works(optimizer, dtype, device)
