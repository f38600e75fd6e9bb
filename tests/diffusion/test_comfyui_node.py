"""The custom node's own logic, with no ComfyUI: starting, stopping, cancelling and refusing."""

import json
import math
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
import safetensors.numpy
import sentencepiece
import torch

from t5serve import Error, Model
from t5serve.bundle.keys import cache_key
from t5serve.bundle.options import ExportOptions
from tests.diffusion.comfyui_mocks import Cancelled, has_ended, imported_node
from tests.support.reference import assert_close, reference
from tests.support.serving import T5SERVE, free_port, live, wait_until

ROOT = Path(__file__).parents[2]
IDS = [5, 9, 1]
# Stands for a t5serve whose export never ends.
ENDLESS_EXPORT = "import time; print('  Writing the encoder: writing the weights, 40%', flush=True); time.sleep(600)"


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_T5SERVE_COMMAND", shlex.join(T5SERVE))
    monkeypatch.setenv("T5SERVE_CACHE_DIR", str(tmp_path / "cache"))
    with imported_node(tmp_path) as node:
        yield node


@pytest.fixture
def local(node, tiny_bundle, tmp_path):
    """Makes a T5's file whose bundle is in the cache already, and returns the node's server for it."""

    def local(name, bundle=tiny_bundle):
        (path := tmp_path / name).write_text(name)
        if bundle is not None:
            options = ExportOptions(model=str(path), tokenizer=str(tmp_path / "tokenizer"))
            shutil.copytree(bundle, tmp_path / "cache" / cache_key(options))
        return node.local_server.LocalServer(path, tmp_path / "tokenizer", "fp32")

    return local


def children_serving(tmp_path):
    children = [child for child in psutil.Process().children() if not has_ended(child)]
    return [child for child in children if str(tmp_path) in " ".join(child.cmdline())]


def test_the_child_is_private_and_follows_the_chosen_file(node, local, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("T5SERVE_HOST", "host.invalid")
    monkeypatch.setenv("T5SERVE_DECODER", "true")  # it would change the bundle
    first, second = local("first.safetensors"), local("second file.gguf")
    [result] = first.encode(input_ids=IDS)
    assert_close(result.encoding, reference(tiny_checkpoint, IDS)["encoding"])

    [child] = children_serving(tmp_path)
    [address] = [connection.laddr for connection in child.net_connections() if connection.status == "LISTEN"]
    assert address.ip == "127.0.0.1"
    assert httpx.get(f"http://127.0.0.1:{address.port}/info").status_code == 401
    assert child.environ()["T5SERVE_API_KEY"] not in " ".join(child.cmdline())
    first.encode(input_ids=IDS)
    assert children_serving(tmp_path) == [child]

    second.encode(input_ids=IDS)
    [child] = children_serving(tmp_path)
    assert str(tmp_path / "second file.gguf") in child.cmdline()

    child.kill()
    wait_until(lambda: has_ended(child) and not node.local_server._running.is_alive())
    assert_close(second.encode(input_ids=IDS)[0].encoding, result.encoding, 0)


def test_an_export_shows_its_progress_and_can_be_cancelled(node, local, tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_T5SERVE_COMMAND", shlex.join([sys.executable, "-c", ENDLESS_EXPORT]))
    node.progress_bar.side_effect = lambda _: node.cancel.set()
    with pytest.raises(Cancelled):
        local("t5.safetensors", bundle=None).info()
    assert node.progress_text.call_args.args[0] == "Writing the encoder: writing the weights, 40%"
    node.progress_bar.assert_called_once_with(40)
    assert children_serving(tmp_path) == []


def test_the_child_ends_when_its_parent_is_killed(node):
    command = [*node.local_server.UNTIL_STDIN_CLOSES, sys.executable, "-c", ENDLESS_EXPORT]
    start = f"import subprocess; subprocess.Popen({command}, stdin=subprocess.PIPE, start_new_session=True).wait()"
    with psutil.Popen([sys.executable, "-c", start], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = parent.children(recursive=True)
        parent.kill()
    assert children
    wait_until(lambda: all(map(has_ended, children)))


def test_a_child_that_cannot_start_says_why(local, monkeypatch):
    server = local("t5.safetensors", bundle=None)
    monkeypatch.setenv("T5SERVE_THREADS", "many")
    with pytest.raises(Error, match=r"^t5serve did not start\. T5SERVE_THREADS cannot be 'many'"):
        server.info()
    monkeypatch.setenv("COMFYUI_T5SERVE_COMMAND", "/no/such folder/t5serve")
    with pytest.raises(Error, match=r"/no/such folder/t5serve was not found.*COMFYUI_T5SERVE_COMMAND"):
        server.info()


def test_the_key_goes_only_to_this_machine_and_to_listed_hosts(node, tiny_bundle, monkeypatch):
    def connect(url):
        return node.remote_server.RemoteServer(url, "")

    with live(tiny_bundle, "--api-key", "the key") as server:
        with pytest.raises(Error, match=r"key in T5SERVE_API_KEY\.$"):
            connect(server.url)
        monkeypatch.setenv("T5SERVE_API_KEY", "the key")
        connect(f" {server.url.removeprefix('http://')}/ ")

        monkeypatch.setattr(node.remote_server, "LOCAL_HOSTS", ())  # now the server is a stranger's
        with pytest.raises(Error, match=r"with 127\.0\.0\.1 in COMFYUI_T5SERVE_HOSTS"):
            connect(server.url)
        monkeypatch.setenv("COMFYUI_T5SERVE_HOSTS", "gpu-box, 127.0.0.1")
        connect(server.url)


def test_a_server_that_stops_or_changes_its_model_is_noticed(node, tiny_checkpoint, bundle_of, monkeypatch):
    monkeypatch.setattr(node.remote_server, "RETRY_SECONDS", 0)
    port = free_port()
    url = f"127.0.0.1:{port}"
    is_changed = node.T5ServeLoader.IS_CHANGED
    with live(bundle_of(tiny_checkpoint), "--port", port):
        server = node.remote_server.RemoteServer(url, "t5serve serve T5_FILE")
        before = is_changed(url=url)
        assert is_changed(url=url) == before

    assert is_changed(url=url) == before
    with pytest.raises(Error, match=r"^No answer .* t5_name, or start a server: t5serve serve T5_FILE$"):
        server.encode(input_ids=IDS)

    with live(bundle_of(tiny_checkpoint, precision="int8"), "--port", port):
        assert is_changed(url=url) != before
        with pytest.raises(Error, match="has changed its model"):
            server.encode(input_ids=IDS)


def test_a_file_that_is_replaced_or_not_yet_known_is_encoded_again(node, tmp_path):
    versions = set()
    for content in ("before", "and after"):
        (tmp_path / "t5.gguf").write_text(content)
        versions.add(node.T5ServeLoader.IS_CHANGED(url="", t5_name="t5.gguf"))
    assert len(versions) == 2
    assert math.isnan(node.T5ServeLoader.IS_CHANGED(url=None))


def test_waiting_for_a_server_can_be_cancelled(node):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        node.cancel.set()
        with pytest.raises(Cancelled):
            node.remote_server.RemoteServer(f"127.0.0.1:{silent.getsockname()[1]}", "")


@pytest.mark.parametrize("how", ["patch", "hook", "bypass"])
@pytest.mark.parametrize(("strength", "skip", "refused"), [(0.5, False, True), (0, False, False), (0.5, True, False)])
def test_a_lora_for_the_t5_is_refused(node, how, strength, skip, refused):
    class BypassHook:
        multiplier = strength

        def forward(self):
            raise NotImplementedError

    t5 = torch.nn.Linear(1, 1)
    t5.server = SimpleNamespace(serve_command="t5serve serve t5.gguf")
    patches, hook_patches = {"clip_l.weight": [(1.0,)]}, {}
    if how == "bypass":
        t5.forward = BypassHook().forward
    else:
        (patches if how == "patch" else hook_patches)["t5xxl.weight"] = [(strength,)]
    patcher = SimpleNamespace(patches=patches, hook_patches={"hook": hook_patches})
    parts = SimpleNamespace(patcher=patcher, cond_stage_model=SimpleNamespace(t5xxl=SimpleNamespace(transformer=t5)))
    clip = node.remote_clip.RemoteClip(parts, "t5xxl", skip)

    if refused:
        with pytest.raises(Error, match=r"t5serve serve t5\.gguf --adapter LORA_FILE"):
            clip.load_model()
    else:
        clip.load_model()
        assert (list(patches), hook_patches) == (["clip_l.weight"], {})


def test_a_file_of_another_type_is_refused(node, tiny):
    info = tiny.get("/info").json()
    node.remote_t5.check_model(info, {"d_model": 32, "model_type": "mt5"})
    with pytest.raises(Error, match="tiny is a t5, and this type needs a umt5"):
        node.remote_t5.check_model(info, {"d_model": 32, "model_type": "umt5"})
    with pytest.raises(Error, match="32 wide"):
        node.remote_t5.check_model(info, {"d_model": 4096, "model_type": "t5"})


@pytest.mark.parametrize(("zeroes_pads", "padding"), [(True, "zeroed"), (False, "masked")])
def test_pads_that_comfyui_zeroes_are_not_computed(node, tiny_bundle, zeroes_pads, padding):
    ids, mask = torch.tensor([[*IDS, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]])
    with Model(tiny_bundle) as model:
        [expected] = model.encode(input_ids=IDS, pad_to=5, padding=padding)
        tokens = dict(zip(expected.input_ids, expected.tokens, strict=True))
        t5 = node.remote_t5.RemoteT5(model, {"d_model": 32}, tokens, zeroes_pads)
        embeds = t5.get_input_embeddings()(ids)
        assert_close(t5(None, mask, embeds)[0][0], expected.encoding)
        with pytest.raises(Error, match="takes only tokens"):
            t5(None, mask, embeds + torch.rand(32))


def test_a_tokenizer_is_found_in_each_kind_of_file(node, tmp_path):
    def read(source):
        return node.sentencepiece_files.extract_sentencepiece(source, tmp_path / "saved").read_bytes()

    model = read(ROOT / "tests/export/data/t5encoder.gguf")
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert tokenizer.encode("the  river council", out_type=str) == ["▁the", "▁river", "▁council"]

    for name in ("spiece_model", "text_encoders.spiece_model"):
        safetensors.numpy.save_file({name: np.frombuffer(model, np.uint8)}, tmp_path / "t5.safetensors")
        assert read(tmp_path / "t5.safetensors") == model
    for content in (model, b"another model"):
        (tmp_path / "spiece.model").write_bytes(content)
        assert read(tmp_path / "spiece.model") == content

    safetensors.numpy.save_file({"shared.weight": np.zeros(1)}, tmp_path / "t5.safetensors")
    with pytest.raises(Error, match="needs its T5's tokenizer"):
        node.T5ServeLoader().load_clip("", "wan", t5_name="t5.safetensors")


def test_the_example_workflow_has_a_value_for_each_input(node):
    workflow = json.loads((ROOT / "comfyui/example_workflows/flux_schnell.json").read_text())
    [values] = [entry["widgets_values"] for entry in workflow["nodes"] if entry["type"] == "T5ServeLoader"]
    inputs = node.T5ServeLoader.INPUT_TYPES()
    by_name = dict(zip(inputs["required"] | inputs["optional"], values, strict=True))
    assert (by_name["type"], by_name["precision"]) == ("flux", "int8")
    # Workflows that were saved before t5_name have these, by position.
    assert " ".join(by_name).startswith("url type clip_name1 clip_name2 clip_name3 tokenizer skip_t5_loras")


def test_the_packed_folder_has_all_that_the_node_imports(tmp_path):
    pack = [sys.executable, ROOT / "comfyui/pack.py"]
    subprocess.run([*pack, tmp_path / "t5serve"], check=True)
    assert "holds other files" in subprocess.run([*pack, tmp_path], capture_output=True, text=True).stderr

    # -S leaves out the editable install of t5serve, and PYTHONPATH gives the other packages back.
    paths = [tmp_path / "t5serve/vendor/client", tmp_path / "t5serve/vendor/export", Path(np.__file__).parents[1]]
    imports = "import t5serve_client.client, t5serve_client.model_check, t5serve_export.checkpoint.gguf_metadata"
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    subprocess.run([sys.executable, "-S", "-P", "-c", imports], env=variables, check=True)

    client = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["dependencies"]
    assert set(client) <= set((tmp_path / "t5serve/requirements.txt").read_text().splitlines())
