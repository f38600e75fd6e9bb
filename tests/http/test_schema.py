"""Requests made from the OpenAPI schema, valid and not, get no 5xx and no reply that is off the schema."""

import subprocess
import sys
from pathlib import Path

from tests.support.serving import live

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_schemathesis(bundle_of, tiny_checkpoint, tmp_path):
    with live(bundle_of(tiny_checkpoint, decoder=True), "--max-response-bytes", "1MB", "--max-length", 128) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = ["--checks", CHECKS, "--seed", "1", "--max-examples", "50", "--phases", "examples,coverage,fuzzing"]
        result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-6000:]
        assert "POST /encode 200" in server.log.read_text()
