"""Make an environment in which onnxruntime's real GPU wheel runs against stubs of NVIDIA's libraries.

    python tests/cuda_stub/build.py [FOLDER]

It needs Linux, a C compiler and binutils. Run again, it updates the environment.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent

# onnxruntime opens these while it runs, so its header does not list them.
OPENED_LATER = ["libcudnn.so", "libcudnn.so.9"]
NO_OP = '__attribute__((weak)) int {0}(void) {{ return stub_log("call", NULL, 0, "{0}"); }}'


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY).stdout


def install_packages(environment: Path, scratch: Path) -> None:
    """What the `cuda` image has, less NVIDIA's own packages."""
    venv.create(environment, with_pip=True, symlinks=True)
    output_of(sys.executable, "docker/requirements.py", scratch)
    packages = scratch / "cuda" / "packages.txt"
    packages.write_text(packages.read_text().replace("[cuda,cudnn]", ""))
    constraints = scratch / "cuda" / "constraints.txt"
    output_of(environment / "bin" / "pip", "install", "--requirement", packages, "--constraint", constraints)


def needed_functions(provider: Path) -> set[str]:
    linked = re.findall(r" U (_*cu\w+)", output_of("nm", "--dynamic", "--undefined-only", provider))
    # cuDNN's functions are looked up by name, so they appear only as strings.
    looked_up = re.findall(r"^cudnn[A-Z]\w+$", output_of("strings", provider), re.MULTILINE)
    return {*linked, *looked_up}


def needed_libraries(provider: Path) -> list[str]:
    return re.findall(r"\[(libcu[\w.]+)\]", output_of("readelf", "--dynamic", provider)) + OPENED_LATER


def build_stubs(environment: Path, scratch: Path) -> None:
    """One library under all of NVIDIA's names, so that they share one log."""
    [provider] = environment.glob("lib/*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so")
    lines = ['#include "stub.h"']
    for name in sorted(needed_functions(provider)):
        lines.append(NO_OP.format(name))
    no_ops = scratch / "no_ops.c"
    no_ops.write_text("\n".join(lines))

    library = environment / "stubs" / "stub.so"
    library.parent.mkdir(exist_ok=True)
    output_of("cc", "-shared", "-fPIC", "-Wall", "-Werror", "-I", HERE, "-o", library, *HERE.glob("*.c"), no_ops)
    for name in needed_libraries(provider):
        link = library.with_name(name)
        link.unlink(missing_ok=True)
        link.symlink_to(library.name)


def main(folder: str = ".venv-cuda-stub") -> None:
    environment = Path(folder).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        install_packages(environment, Path(scratch))
        build_stubs(environment, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
