"""The compose file, the images, and the manual's tables.

The tests marked `images` build and run the images with buildah, as root. They need no Docker engine. BASE names a
base image; without it, they make one with debootstrap.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml
from packaging.requirements import Requirement

from t5serve.settings import ExportSettings, Settings
from tests.support.serving import encode, error_of, free_port, live, wait_until

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
MANUAL = (ROOT / "docs/deployment.md").read_text()
USER = 10001


def variables(settings):
    return {f"T5SERVE_{name.upper()}" for name in settings.model_fields}


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


def test_the_manual_lists_every_option():
    listed = set(
        re.findall(r"^\| `(?:--)?([\w-]+)` \|", MANUAL.partition("## Settings")[2].partition("\n## ")[0], re.M)
    )
    assert {name.lower().replace("-", "_") for name in listed} == Settings.model_fields.keys()


def test_the_manual_lists_every_metric(tiny):
    served = re.findall(r"^# TYPE (t5serve_\w+)", tiny.get("/metrics").text, re.M)
    listed = re.findall(r"^\| `(t5serve_\w+)`", MANUAL, re.M)
    assert set(listed) == {name for name in served if not name.endswith("_created")}


def test_compose_passes_on_every_option_that_the_images_do_not_fix():
    fixed = {"T5SERVE_HOST", "T5SERVE_PORT", "T5SERVE_DEVICE", "T5SERVE_CACHE_DIR"}
    assert SERVICES["export"]["environment"].keys() == variables(ExportSettings) | {"HF_TOKEN", "T5SERVE_API_KEY"}
    for server in ("cpu", "cuda"):
        assert SERVICES[server]["environment"].keys() == variables(Settings) - fixed


def test_each_image_installs_one_onnxruntime_and_only_the_exporter_torch(tmp_path):
    output_of(sys.executable, "docker/requirements.py", tmp_path)
    export, cpu, cuda = (
        {Requirement(line).name for line in (tmp_path / image / "packages.txt").read_text().splitlines()}
        for image in ("export", "cpu", "cuda")
    )
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert export == {Requirement(line).name for line in declared}
    assert {"fastapi", "onnxruntime"} <= cpu and {"torch", "transformers"} <= export - cpu
    assert cuda == cpu - {"onnxruntime"} | {"onnxruntime-gpu"}
    pin = re.search(r"^onnxruntime==(.+)", (ROOT / "constraints.txt").read_text(), re.M)[1]
    pins = (tmp_path / "cuda/constraints.txt").read_text()
    assert f"\nonnxruntime-gpu=={pin}\n" in pins and "\nnvidia-cublas==13." in pins


def test_the_health_check_tells_a_live_server_from_none(tiny_bundle):
    def check(port):
        environment = os.environ | {"T5SERVE_PORT": str(port)}
        command = [sys.executable, ROOT / "docker/healthcheck.py"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with live(tiny_bundle, "--api-key", "sesame") as server:
        assert check(httpx.URL(server.url).port).returncode == 0
    refused = check(free_port())
    assert refused.returncode == 1 and "did not answer" in refused.stderr


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


@pytest.mark.images
def test_hadolint_accepts_the_dockerfile():
    need("hadolint")
    assert output_of("hadolint", "Dockerfile") == ""


@pytest.mark.images
def test_compose_starts_cuda_by_default_and_publishes_on_loopback():
    need("docker-compose")

    def services(*names, **environment):
        command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json", *names]
        return json.loads(output_of(*command, env={"PATH": os.environ["PATH"], **environment}))["services"]

    default = services()
    assert default.keys() == {"export", "cuda"}
    assert default["cuda"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert default["cuda"]["ports"][0]["host_ip"] == "127.0.0.1"

    asked = services("cpu", T5SERVE_HOST="0.0.0.0", T5SERVE_PRECISION="int8")
    assert asked.keys() == {"export", "cpu"}
    assert asked["cpu"]["ports"][0]["host_ip"] == "0.0.0.0"
    assert [service["environment"]["T5SERVE_PRECISION"] for service in asked.values()] == ["int8", "int8"]
    assert all(service["read_only"] for service in (default | asked).values())


@pytest.mark.images
def test_compose_shows_the_exporter_a_misspelt_variable_and_not_the_key(tmp_path):
    need("docker-compose")
    (tmp_path / ".env").write_text("T5SERVE_APIKEY=one\nT5SERVE_API_KEY=two\nT5SERVE_CACHE_DIR=/elsewhere\n")
    command = [
        "docker-compose",
        "--file",
        shutil.copy(ROOT / "docker-compose.yml", tmp_path),
        "config",
        "--format=json",
    ]
    services = json.loads(output_of(*command))["services"]

    expected = {"T5SERVE_APIKEY": "one", "T5SERVE_API_KEY": "", "T5SERVE_CACHE_DIR": "/cache/bundles"}
    assert services["export"]["environment"].items() >= expected.items()
    assert services["cuda"]["environment"]["T5SERVE_API_KEY"] == "two"


class Image:
    """A stage of the Dockerfile, built, and a container of it."""

    def __init__(self, target, base, cleanup):
        options = ["--isolation", "chroot", "--format", "docker", "--build-arg", f"BASE={base}"]
        if wheels := os.environ.get("PIP_FIND_LINKS"):  # a folder, with torch's CPU build
            options += ["--volume", f"{wheels}:/wheels:ro", "--build-arg", "PIP_FIND_LINKS=/wheels"]
        name = f"localhost/t5serve-test-{target}"
        output_of("buildah", "build", *options, "--target", target, "--tag", name, ".")
        cleanup.callback(output_of, "buildah", "rmi", name)
        self._container = output_of("buildah", "from", name)
        cleanup.callback(output_of, "buildah", "rm", self._container)
        self.config = json.loads(output_of("buildah", "inspect", "--type", "image", name))["Docker"]["config"]

    def command(self, *program, volumes=(), **environment):
        """Without a program, the image's own."""
        options = [f"--volume={volume}" for volume in volumes] + [f"--env={k}={v}" for k, v in environment.items()]
        program = program or self.config["Entrypoint"] + self.config["Cmd"]
        return ["buildah", "run", "--isolation", "chroot", *options, self._container, "--", *program]

    def packages(self):
        return {package["name"] for package in json.loads(output_of(*self.command("pip", "list", "--format=json")))}


@pytest.fixture(scope="module")
def build():
    need("buildah")
    if os.geteuid() != 0:
        pytest.skip("needs root")
    with ExitStack() as cleanup:
        if not (base := os.environ.get("BASE")):
            need("debootstrap")
            output_of("docker/base.sh", base := "localhost/t5serve-test-base")
            cleanup.callback(output_of, "buildah", "rmi", base)
        yield lambda target: Image(target, base, cleanup)


@pytest.fixture(scope="module")
def exported(build, tiny_checkpoint, tmp_path_factory):
    """The options with which a server finds what the export image has written."""
    cache, model = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("models") / "tiny"
    shutil.copytree(tiny_checkpoint, model)
    for path in (cache, model, *model.iterdir()):
        os.chown(path, USER, USER)
    options = {"T5SERVE_MODEL": "/models/tiny", "volumes": [f"{model}:/models/tiny:ro", f"{cache}:/cache"]}
    export = build("export").command(**options)
    first, again = (subprocess.run(export, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, again.returncode) == (0, 0), first.stderr
    assert "Exporting" in first.stderr and "Exporting" not in again.stderr
    options["volumes"][1] += ":ro"
    return options


@pytest.mark.images
def test_the_cpu_image_serves_the_export_as_a_user_who_writes_nothing(build, exported, tiny):
    image, port = build("cpu"), free_port()
    assert {name for name in image.packages() if re.match("torch|onnxruntime", name)} == {"onnxruntime"}
    health_check = image.command(*image.config["Healthcheck"]["Test"][1:], T5SERVE_PORT=port)
    command = image.command(**exported, T5SERVE_HOST="127.0.0.1", T5SERVE_PORT=port, T5SERVE_API_KEY="sesame")
    with subprocess.Popen(command) as buildah, httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        try:
            wait_until(lambda: buildah.poll() is not None or subprocess.run(health_check).returncode == 0)
            (server,) = [p for p in psutil.Process(buildah.pid).children(recursive=True) if p.name() == "t5serve"]
            assert set(server.uids()) == {USER}
            error_of(client.post("/encode", json={"text": "the cat"}), 401)
            client.headers["Authorization"] = "Bearer sesame"
            (result,), (expected,) = encode(client, text="the cat"), encode(tiny, text="the cat")
            np.testing.assert_allclose(result["encoding"], expected["encoding"], atol=1e-5)
            server.terminate()
            assert buildah.wait(60) == 0
        finally:
            if buildah.poll() is None:
                for process in psutil.Process(buildah.pid).children(recursive=True):
                    process.kill()
    owned = image.command("find", "/", "-xdev", "!", "-readable", "-prune", "-o", "-user", "t5serve", "-print")
    assert output_of(*owned) == "/cache"


@pytest.mark.images
def test_the_cuda_image_lacks_only_the_driver_and_says_so(build, exported):
    image = build("cuda")
    assert {name for name in image.packages() if re.match("torch|onnxruntime", name)} == {"onnxruntime-gpu"}
    pinned = re.findall(r"^nvidia\S+", (ROOT / "docker/nvidia.txt").read_text(), re.M)
    assert re.findall(r"^nvidia\S+", output_of(*image.command("pip", "freeze")), re.M) == pinned
    provider = "/opt/t5serve/lib/python*/site-packages/onnxruntime/capi/libonnxruntime_providers_cuda.so"
    libraries = output_of(*image.command("sh", "-c", f"ldd {provider}"))
    assert re.findall(r"(\S+) => not found", libraries) == ["libcuda.so.1"]

    command = image.command(**exported, T5SERVE_HOST="127.0.0.1", T5SERVE_PORT=0)
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert re.search(r"^Error: --device cuda was asked for, but .*driver", result.stderr, re.M), result.stderr
