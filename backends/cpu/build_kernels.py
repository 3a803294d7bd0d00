"""The build hook that compiles the CPU kernels. Without a compiler the package is built without them."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = ["-O3", "-std=c11", "-shared", "-fPIC", "-ffp-contract=off", "-fno-trapping-math"]


class BuildKernels(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "backends/cpu/hwqat_cpu")
        library = package / "libkernels.so"
        library.unlink(missing_ok=True)  # one from older sources must not outlive a failed build
        compiler = shlex.split(os.environ.get("CC", "cc"))
        failure: Exception | None = None
        for threading in (["-fopenmp"], []):  # Apple's clang has no OpenMP
            try:
                subprocess.run(
                    [*compiler, *FLAGS, *threading, *sorted(package.glob("*.c")), "-o", library], check=True
                )
            except (OSError, subprocess.CalledProcessError) as error:
                failure = error
                continue
            if version != "editable":
                build_data["force_include"][str(library)] = f"{package.name}/{library.name}"
                build_data["pure_python"] = False
                # ctypes loads the library, so one wheel serves every Python and every torch.
                build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
            return
        self.app.display_warning(f"The CPU kernels were not built, so the reference will run: {failure}")
