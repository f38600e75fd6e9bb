"""The native operators, in C++. Read `operators.cc` first. This file finds the build that suits the CPU."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from t5serve.runtime.kernels.build import BUILDS, library_path


@dataclass(frozen=True)
class Kernels:
    build: str
    library: Path

    @property
    def instruction_set(self) -> str:
        return self.build.partition("-")[0]

    def register(self, options: onnxruntime.SessionOptions) -> None:
        """Give a session these operators. All sessions of one `Kernels` share one budget of threads."""
        options.add_session_config_entry("t5serve.model", str(id(self)))
        options.add_session_config_entry("t5serve.threads", str(options.intra_op_num_threads))
        options.register_custom_ops_library(str(self.library))


def usable_kernels() -> list[Kernels]:
    """The builds that this CPU can run, fastest first. There are none if no compiler was at hand."""
    if not library_path("portable").exists():
        return []
    cpu_supports = ctypes.CDLL(str(library_path("portable"))).cpu_supports
    cpu_supports.restype = ctypes.c_bool
    return [Kernels(name, library_path(name)) for name in BUILDS if cpu_supports(name.encode())]
