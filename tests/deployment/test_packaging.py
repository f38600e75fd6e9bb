"""Installed outside the checkout, the package serves with native kernels, or says that it has none."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from t5serve.runtime.kernels import usable_kernels
from tests.support.reference import assert_close, reference
from tests.support.serving import encode, live

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]
ALONE = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]


@pytest.fixture
def repository(request, tmp_path):
    """The tracked files as they are now, with nothing that was built."""
    root = request.config.rootpath
    copy = tmp_path / "repository"
    for name in subprocess.check_output(["git", "ls-files", ":!tests", ":!docs"], cwd=root, text=True).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        subprocess.run([*git, *arguments], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git", "no compiler"])
def test_an_installed_package(repository, tmp_path, tiny_checkpoint, tiny_bundle, way):
    requirement = f"git+{repository.as_uri()}"
    if way == "wheel":
        subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", tmp_path, repository], check=True)
        [requirement] = tmp_path.glob("*.whl")
        assert not requirement.name.endswith("-any.whl")
    # A wheel needs no compiler where it is installed.
    compiler = {} if way == "git" else {"CXX": "no-such-compiler"}
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *ALONE, "--target", site, requirement], env=os.environ | compiler, check=True)
    shutil.rmtree(repository)

    with live(tiny_bundle, env=os.environ | {"PYTHONPATH": str(site)}, cwd=tmp_path) as server:
        kernels = server.client.get("/info").json()["kernels"]
        [result] = encode(server.client, text="the river council")
        mapped_files = Path(f"/proc/{server.process.pid}/maps").read_text()
        log = server.log.read_text()
    assert_close(result["encoding"], reference(tiny_checkpoint, result["input_ids"])["encoding"])
    if way == "no compiler":
        assert kernels == "stock" and "slower stock operators" in log
    else:
        assert kernels == usable_kernels()[0].instruction_set
        assert f"{site}/t5serve/runtime/kernels/operators-" in mapped_files
