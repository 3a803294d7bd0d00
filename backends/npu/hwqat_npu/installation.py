"""Importing torch_npu, or finding out why it cannot be."""

import re
from functools import cache
from importlib import import_module
from importlib.metadata import distributions

import torch

from hwqat.plugin import Probe

CPU_TORCH = "pip install --force-reinstall 'torch=={}.*' --index-url https://download.pytorch.org/whl/cpu"
CANN = "Install CANN, then: source /usr/local/Ascend/ascend-toolkit/set_env.sh"


@cache  # an import that failed halfway gives another error the second time
def fault() -> Probe | None:
    """Import torch_npu, and return why that fails, or None if it works."""
    release = _release(torch.__version__)
    install = f"pip install 'torch-npu=={release}.*'"
    # A build for another torch has another ABI, and importing it may crash.
    for found in distributions(name="torch-npu"):
        if _release(found.version) != release:
            reason = f"torch-npu {found.version} does not match torch {torch.__version__}"
            return Probe(reason=reason, remedy=f"Run: {install}", is_faulty=True)
    try:
        import_module("torch_npu")
    except Exception as error:  # a wrong ASCEND_HOME_PATH raises a bare Exception
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            remedy = f"Install Ascend's CANN toolkit, then the npu extra: {install}"
            return Probe(reason="torch_npu is not installed", remedy=remedy)
        cause = str(error).strip().partition("\n")[0]
        if "Two accelerators" in cause:
            reason = f"torch_npu needs the CPU build of torch, and this is {torch.__version__}"
            return Probe(reason=reason, remedy=f"Run: {CPU_TORCH.format(release)}", is_faulty=True)
        return Probe(reason=f"torch_npu cannot be imported: {cause}", remedy=CANN, is_faulty=True)
    return None


def _release(version: str) -> str:
    """Return 2.13.0 for 2.13.0+cpu, 2.13.0rc1 and 2.13.0.post1."""
    return ".".join(re.findall(r"\d+", version)[:3])
