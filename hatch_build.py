"""Compile the native kernels when the package is built. Without a compiler it is built without them."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "service/t5serve/runtime/kernels"


class CompileKernels(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, KERNELS)
        try:
            runpy.run_path(str(folder / "build.py"), run_name="__main__")
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The native kernels were not built, so stock operators will run: {error}")
            for library in folder.glob("*.so"):  # all of them or none, and never those of an older source
                library.unlink()
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"{KERNELS}/*.so")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
