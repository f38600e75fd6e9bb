import hashlib
import os
import shutil
from pathlib import Path

import pytest

import t5serve.bundle
import t5serve.runtime
import t5serve_export
from t5serve.bundle.keys import cache_key
from t5serve.bundle.options import ExportJob, ExportOptions
from t5serve.runtime.options import DeviceOptions
from t5serve_export.__main__ import run as run_export
from tests.support import checkpoints
from tests.support.serving import in_process, live

for name in [name for name in os.environ if name.startswith("T5SERVE_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--kernels", choices=["auto", "stock"], default="auto", help="What sessions run by default.")


def pytest_configure(config):
    if config.getoption("--kernels") == "stock":
        os.environ["T5SERVE_KERNELS"] = "stock"  # for the commands that tests start
        DeviceOptions.model_fields["kernels"].default = "stock"
        DeviceOptions.model_rebuild(force=True)


@pytest.fixture(scope="session")
def bundle_of(request):
    """Export a checkpoint, or migrate a bundle. The result is kept until the code that writes it changes."""
    packages = [Path(package.__file__).parent for package in (t5serve_export, t5serve.bundle, t5serve.runtime)]
    inputs = [path for package in packages for path in sorted(package.rglob("*.py"))]
    inputs.append(request.config.rootpath / "constraints.txt")
    version = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    cache = request.config.cache.mkdir("bundles")
    for stale in set(cache.iterdir()) - {cache / version}:
        shutil.rmtree(stale, ignore_errors=True)  # another worker may be at it too

    def bundle_of(model, **options):
        source = ExportOptions(model=str(model), **options)
        output = cache / version / cache_key(source)
        if not output.exists():
            run_export(ExportJob(options=source, output=output, replace=False))
        return output

    return bundle_of


@pytest.fixture
def exporter_in_process(monkeypatch):
    """Saves each export the seconds that a new process takes to import torch."""
    monkeypatch.setattr("t5serve.bundle.cache._run_exporter", run_export)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """Two layers of three heads, with a gated feed-forward and a decoder."""
    folder = tmp_path_factory.mktemp("checkpoints") / "tiny"
    return checkpoints.save_t5(folder, feed_forward_proj="gated-gelu")


@pytest.fixture(scope="session")
def tiny_bundle(bundle_of, tiny_checkpoint):
    return bundle_of(tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny(tiny_bundle):
    with in_process(tiny_bundle) as client:
        yield client


@pytest.fixture(scope="session")
def t5_small(bundle_of):
    """The real model, behind a real uvicorn."""
    with live(bundle_of(checkpoints.T5_SMALL)) as server:
        yield server
