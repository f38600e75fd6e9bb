"""`t5serve serve`: its settings, and the ways in which it refuses to start."""

import json
import os
import resource
import shutil
import socket
import subprocess
from functools import partial

import onnxruntime
import pytest
from pydantic import create_model

from t5serve.bundle.folder import Bundle, write_manifest
from t5serve.settings import Settings
from tests.support.checkpoints import T5_SMALL
from tests.support.serving import T5SERVE, encode, free_port, live, metric, refusal


def test_a_flag_beats_a_variable_and_an_empty_variable_is_unset(tiny_bundle):
    variables = {"MODEL": str(tiny_bundle), "MAX_LENGTH": "77", "MAX_INPUTS": "5", "MAX_TEXT_BYTES": ""}
    environment = os.environ | {f"T5SERVE_{name}": value for name, value in variables.items()}
    with live("--max-inputs", 9, "--max-body-bytes", "2MiB", env=environment) as server:
        limits = server.client.get("/info").json()["limits"]
        assert "Device: " in server.log.read_text()
    assert (
        limits.items() >= {"max_length": 77, "max_inputs": 9, "max_text_bytes": 2**20, "max_body_bytes": 2**21}.items()
    )


def test_the_port_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("T5SERVE_PORT", "tcp://10.0.0.7:8000")
    assert Settings().port == 8000


def test_a_bad_setting_is_named_as_it_was_given(tiny_bundle):
    assert "--max-length cannot be '0'" in refusal("serve", tiny_bundle, "--max-length", 0)
    assert "T5SERVE_DEVICE cannot be 'gpu'" in refusal("serve", tiny_bundle, env=os.environ | {"T5SERVE_DEVICE": "gpu"})
    assert "{query} and {document}" in refusal("serve", tiny_bundle, "--rerank-template", "{query}")
    assert "two words" in refusal("serve", tiny_bundle, "--rerank-labels", "yes")


def test_a_port_in_use(tiny_bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in refusal("serve", tiny_bundle, "--port", port)


def test_a_server_that_is_still_loading_keeps_its_port(tiny_bundle, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    manifest = bundle / "t5serve.json"
    manifest.unlink()
    os.mkfifo(manifest)  # holds the first server in the middle of its loading
    port = free_port()
    with subprocess.Popen([*T5SERVE, "serve", bundle, "--port", str(port)]) as first, manifest.open("wb"):
        try:
            assert "Address already in use" in refusal("serve", tiny_bundle, "--port", port)
        finally:
            first.terminate()


def test_a_server_can_start_on_the_port_that_another_has_just_left(tiny_bundle):
    port = free_port()
    for _ in range(2):
        with live(tiny_bundle, "--port", port) as server:
            # The side that closes first keeps the port in TIME_WAIT.
            assert server.client.get("/health", headers={"Connection": "close"}).status_code == 200


def test_max_batch_tokens_bounds_the_batches(tiny_bundle):
    with live(tiny_bundle, "--max-batch-tokens", 100) as server:
        assert server.client.get("/info").json()["max_batch_tokens"] == 100
        encode(server.client, input_ids=[[id_] * 30 for id_ in range(5, 17)], pooling="mean")
        num_batches = metric(server.client, "t5serve_batch_size_count")
        assert num_batches >= 4
        assert metric(server.client, 't5serve_batch_size_bucket{le="4.0"}') == num_batches


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="CUDA may work here")
def test_cuda_without_a_gpu(tiny_bundle):
    assert "no CUDA provider" in refusal("serve", tiny_bundle, "--device", "cuda", "--port", 0)


def test_an_option_that_contradicts_the_bundle(tiny_bundle):
    assert "--subfolder x contradicts" in refusal("serve", tiny_bundle, "--subfolder", "x", "--port", 0)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def triple_the_attention_scale(path):
    entries = json.loads(path.read_text())
    entries["architecture"]["attention_scale"] = 3.0
    path.write_text(json.dumps(entries))


def add_an_entry_of_a_later_release(path):
    manifest = Bundle.open(path.parent).manifest
    later = create_model("Later", __base__=type(manifest), later_entry=(int, 1))
    write_manifest(path.parent, later(**dict(manifest)))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("encoder.weights", flip_a_byte, "encoder.weights does not match its checksum"),
        ("tokenizer.json", os.remove, "tokenizer.json is missing"),
        ("t5serve.json", triple_the_attention_scale, "t5serve.json does not match its checksum"),
        ("t5serve.json", os.remove, "t5serve.json is missing"),
        ("t5serve.json", lambda path: os.truncate(path, 50), "t5serve.json is not valid"),
        ("t5serve.json", lambda path: path.write_text(json.dumps({"format_version": 99})), "Upgrade t5serve"),
        ("t5serve.json", add_an_entry_of_a_later_release, "the entry later_entry, which this t5serve cannot read"),
    ],
)
def test_a_damaged_bundle(tiny_bundle, tmp_path, name, damage, cause):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    damage(bundle / name)
    assert cause in refusal("serve", bundle, "--port", 0)


def test_a_model_with_a_decoder_needs_no_gibibyte_of_address_space_for_its_cache(bundle_of):
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (1_200_000_000, 1_200_000_000))
    environment = os.environ | {"MALLOC_ARENA_MAX": "2", "RAYON_NUM_THREADS": "2"}  # else these follow the cores
    bundle = bundle_of(T5_SMALL, decoder=True)

    with live(bundle, "--threads", 2, preexec_fn=limit, env=environment) as server:
        [result] = encode(server.client, "/decode", text="translate English to German: The house is small.")

    assert result["text"] == "Das Haus ist klein."
