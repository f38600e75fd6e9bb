"""The last release of t5serve as a peer. It exports its own bundles, and runs on this environment's packages."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.servers import Server
from t5serve.bundle.manifest import Precision
from t5serve.settings import Cache

REPOSITORY = Path(__file__).parent.parent
LAST_RELEASE = "96780e3"
PACKAGES = ("service", "export", "client")
KERNEL_BUILD = "service/t5serve/runtime/kernels/build.py"
T5SERVE = [sys.executable, "-P", "-m", "t5serve"]


def earlier_commit(
    name: str, commit: str, checkpoint: Path, precision: Precision, options: list[str], *, decoder: bool = False
) -> Server:
    variables = variables_for(commit)
    model = [str(checkpoint), "--precision", precision, *(["--decoder"] if decoder else [])]
    subprocess.run([*T5SERVE, "export", *model], env=os.environ | variables, check=True, stdout=sys.stderr)
    return Server(name, [*T5SERVE, "serve", *model, *options, "--port"], variables)


def variables_for(commit: str) -> dict[str, str]:
    """With these, T5SERVE runs that commit."""
    source = _check_out(commit)
    return {
        "PYTHONPATH": os.pathsep.join(str(source / package) for package in PACKAGES),
        "T5SERVE_CACHE_DIR": str(source / "bundles"),
    }


def _check_out(commit: str) -> Path:
    full_hash = subprocess.check_output(["git", "rev-parse", "--verify", commit], cwd=REPOSITORY, text=True).strip()
    source = Cache().cache_dir / "commits" / full_hash
    if not source.exists():
        archive = subprocess.check_output(["git", "archive", full_hash, *PACKAGES], cwd=REPOSITORY)
        source.mkdir(parents=True)
        subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
        subprocess.run([sys.executable, source / KERNEL_BUILD], check=True)
    return source
