"""The build hook that compiles the CPU kernels. Without a compiler the package is built without them."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildKernels(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "backends/cpu/hwqat_cpu")
        compile_kernels = runpy.run_path(str(package.with_name("compile_kernels.py")))["compile_kernels"]
        try:
            libraries = compile_kernels(package)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The CPU kernels were not built, so the reference will run: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {str(path): f"{package.name}/{path.name}" for path in libraries}
            build_data["pure_python"] = False
            # ctypes loads the libraries, so one wheel serves every Python and every torch.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
