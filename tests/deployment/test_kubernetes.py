"""The Kubernetes manifest. No cluster is started: it is held to Kubernetes' schema, and its commands are run here."""

import copy
import os
import subprocess
import tempfile
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.support.serving import T5SERVE, encode, error_of, free_port, run, wait_until

MANIFEST = Path(__file__).parents[2] / "kubernetes.yaml"
RESOURCES = {resource["kind"]: resource for resource in yaml.safe_load_all(MANIFEST.read_text())}
POD = RESOURCES["Deployment"]["spec"]["template"]["spec"]
[EXPORTER] = POD["initContainers"]
[SERVER] = POD["containers"]

SECRET = {"api-key": "sesame\n"}  # as `kubectl create secret --from-file` leaves it
# What the kubelet gives every pod beside the manifest's Service.
SERVICE_LINKS = {
    "T5SERVE_SERVICE_HOST": "10.96.0.7",
    "T5SERVE_SERVICE_PORT": "8000",
    "T5SERVE_SERVICE_PORT_HTTP": "8000",
    "T5SERVE_PORT": "tcp://10.96.0.7:8000",
    "T5SERVE_PORT_8000_TCP": "tcp://10.96.0.7:8000",
    "T5SERVE_PORT_8000_TCP_PROTO": "tcp",
    "T5SERVE_PORT_8000_TCP_PORT": "8000",
    "T5SERVE_PORT_8000_TCP_ADDR": "10.96.0.7",
}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_it_fits_kubernetes_schema(version):
    for resource in RESOURCES.values():
        kubernetes_validate.validate(resource, version, strict=True)

    misspelt = copy.deepcopy(RESOURCES["Deployment"])
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="livenesProbe"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_its_parts_find_each_other():
    service = RESOURCES["Service"]["spec"]
    [port] = SERVER["ports"]
    assert service["selector"] == RESOURCES["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert service["ports"][0]["targetPort"] == port["name"]
    assert f"EXPOSE {port['containerPort']}" in MANIFEST.with_name("Dockerfile").read_text()
    assert (
        POD["volumes"][0]["persistentVolumeClaim"]["claimName"]
        == RESOURCES["PersistentVolumeClaim"]["metadata"]["name"]
    )


def variables_of(container, **of_this_machine):
    [source] = container["envFrom"]
    assert source["configMapRef"]["name"] == RESOURCES["ConfigMap"]["metadata"]["name"]
    variables = os.environ | SERVICE_LINKS | RESOURCES["ConfigMap"]["data"]
    for variable in container["env"]:
        reference = variable["valueFrom"]["secretKeyRef"]
        if not reference.get("optional"):
            variables[variable["name"]] = SECRET[reference["key"]]
    return variables | {f"T5SERVE_{name.upper()}": str(value) for name, value in of_this_machine.items()}


@pytest.mark.slow
def test_the_server_finds_the_init_containers_export_and_passes_its_probes(tiny_checkpoint, tmp_path):
    here = {"model": tiny_checkpoint, "cache_dir": tmp_path, "device": "cpu"}
    exported = run(*EXPORTER["args"], env=variables_of(EXPORTER, **here))
    assert exported.returncode == 0, exported.stderr

    port = free_port()
    command = [*T5SERVE, *SERVER["args"], "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile("r") as log,
        subprocess.Popen(command, env=variables_of(SERVER, **here), stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):
        try:
            wait_until(lambda: server.poll() is not None or "Serving at" in Path(log.name).read_text())
            assert "Exporting" not in Path(log.name).read_text()
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                assert SERVER[probe]["httpGet"]["port"] == SERVER["ports"][0]["name"]
                assert client.get(SERVER[probe]["httpGet"]["path"]).status_code == 200
            error_of(client.post("/encode", json={"text": "the cat"}), 401)
            client.headers["Authorization"] = "Bearer sesame"
            assert client.get("/info").json()["precision"] == "bf16"
            assert len(encode(client, text="the cat")) == 1
        finally:
            server.terminate()
    assert server.returncode == 0
