"""The OpenAPI schema describes every field, and the replies keep to it."""

import subprocess
import sys
from pathlib import Path

from tests.support.serving import live

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def fields_in(node, path=""):
    """Every property and query parameter, at any depth, with the path to it."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    for name, field in node.get("properties", {}).items():
        yield f"{path}/{name}", field
    if node.get("in") == "query":
        yield f"{path}/{node['name']}", node
    for key, child in node.items():
        yield from fields_in(child, f"{path}/{key}")


def test_every_field_and_every_route_has_a_description(tiny):
    schema = tiny.get("/openapi.json").json()
    described = dict(fields_in(schema))
    names = {path.rpartition("/")[2] for path in described}
    assert {"pad_to", "query_length", "cross_attentions", "d_kv", "code"} < names
    for path, operations in schema["paths"].items():
        described |= {f"{method} {path}": operation for method, operation in operations.items()}
    assert [path for path, field in described.items() if not field.get("description")] == []


def test_schemathesis(bundle_of, tiny_checkpoint, tmp_path):
    with live(bundle_of(tiny_checkpoint, decoder=True), "--max-response-bytes", "1MB", "--max-length", 128) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = ["--checks", CHECKS, "--seed", "1", "--max-examples", "50", "--phases", "examples,coverage,fuzzing"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert "POST /encode 200" in server.log.read_text()
