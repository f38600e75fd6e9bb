"""Run the kernels' tests on builds with AddressSanitizer and UndefinedBehaviorSanitizer: `make test-sanitizers`."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from t5serve.runtime.kernels import usable_kernels
from t5serve.runtime.kernels.build import compile_library

FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TESTS = sorted(Path(__file__).parent.glob("test_*_kernel.py"))


def runtime_library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernels: compile_library(kernels.build, Path(folder), FLAGS), usable_kernels()))
        variables = {
            "SANITIZED_KERNELS": folder,
            # Python is not instrumented, so the sanitizer must be loaded first. It needs libstdc++ for exceptions.
            "LD_PRELOAD": f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        command = [sys.executable, "-m", "pytest", "--capture=sys", "--noconftest", "-k", "not stock", *TESTS]
        return subprocess.run([*command, *sys.argv[1:]], env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(main())
