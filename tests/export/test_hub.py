"""Models on the Hugging Face Hub, here a stand-in that serves folders."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from t5serve_export import progress
from tests.export.helpers import edit_json, export_error, open_checkpoint
from tests.export.test_gguf import FILE as GGUF_FILE
from tests.support.serving import refusal

COMMIT = "c0ffee00" * 5


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.num_requests += 1
        fault = self.server.fault(self.server.num_requests)
        if fault == "stall":
            self.rfile.read()  # until the client hangs up
            return b""
        status, headers, body = (fault, {}, b"") if fault else self.look_up(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def look_up(self, path):
        match = re.fullmatch(r"(?:/api/models)?/(?P<model>[^/]+/[^/]+)(?:/resolve/\w+/(?P<file>.+)|/.*)?", path)
        if match is None or not (folder := self.server.root / match["model"]).is_dir():
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if match["file"] is None:
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*") if file.is_file()]
            return 200, {}, json.dumps({"id": match["model"], "sha": COMMIT, "siblings": files}).encode()
        if match["model"].startswith("gated/"):
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        content = (folder / match["file"]).read_bytes()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, {}, content[int(part[1]) : int(part[2]) + 1]
        self.server.downloads.add(match["file"])
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}, content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Both this process and its children use it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.downloads = tmp_path / "hub", set()
        server.num_requests, server.fault = 0, lambda number: None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr("t5serve_export.checkpoint.repository.RETRY_SECONDS", 0)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_filename_downloads_that_file_alone_and_shows_progress(hub, monkeypatch, capsys):
    (folder := hub.root / "someone/t5-gguf").mkdir(parents=True)
    for name in ("t5-Q4.gguf", "t5-Q8.gguf"):
        shutil.copy(GGUF_FILE, folder / name)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.step("Opening"):
        assert open_checkpoint("someone/t5-gguf", filename="t5-Q4.gguf").revision == COMMIT
    assert hub.downloads == {"t5-Q4.gguf"}
    assert "Opening: downloading t5-Q4.gguf, 100%" in capsys.readouterr().err


@pytest.mark.parametrize("filename", ["model.safetensors", "t5xxl.safetensors"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot build a tokenizer"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", split_special_tokens=True), "split_special_tokens"),
        (lambda folder: [(folder / name).unlink() for name in ("tokenizer.json", "spiece.model")], "no tokenizer"),
        (lambda folder: (folder / "config.json").write_text("{"), "not JSON"),
        (lambda folder: edit_json(folder / "config.json", d_kv="eight"), "d_kv"),
    ],
    ids=["damaged tokenizer", "tokenizer's setting", "no tokenizer", "damaged config", "config's entry"],
)
def test_a_fault_in_a_small_file_is_found_before_any_weights_come_down(hub, tiny_checkpoint, filename, spoil, cause):
    folder = shutil.copytree(tiny_checkpoint, hub.root / "someone/t5")
    (folder / "model.safetensors").rename(folder / filename)
    spoil(folder)

    assert cause in export_error("someone/t5", filename=filename)
    assert filename not in hub.downloads


def test_a_tokenizer_for_a_larger_model_is_found_before_the_weights_come_down(hub, tiny_checkpoint):
    edit_json(shutil.copytree(tiny_checkpoint, hub.root / "someone/t5") / "config.json", vocab_size=100)
    assert "embeddings for 100" in export_error("someone/t5")
    assert "model.safetensors" not in hub.downloads


def test_a_downloaded_model_is_read_offline(hub, tiny_checkpoint, monkeypatch):
    shutil.copytree(tiny_checkpoint, hub.root / "someone/t5")
    online = open_checkpoint("someone/t5")
    shutil.rmtree(hub.root)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    offline = open_checkpoint("someone/t5")
    assert (offline.revision, offline.weight_files) == (COMMIT, online.weight_files)
    assert offline.tokenizer("the cat") == online.tokenizer("the cat")
    assert "not in Hugging Face's cache" in export_error("someone/other")


def test_one_429_is_retried_whichever_request_gets_it(hub, monkeypatch, tmp_path):
    (folder := hub.root / "someone/t5-gguf").mkdir(parents=True)
    shutil.copy(GGUF_FILE, folder / "t5.gguf")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    open_checkpoint("someone/t5-gguf", filename="t5.gguf")

    for refused in range(1, hub.num_requests + 1):
        shutil.rmtree(tmp_path / "downloads")
        hub.num_requests, hub.fault = 0, {refused: 429}.get
        assert open_checkpoint("someone/t5-gguf", filename="t5.gguf").revision == COMMIT
        assert hub.num_requests > refused


@pytest.mark.parametrize("fault", ["stall", 429, 503])
def test_a_failing_hub_is_asked_twice_and_then_the_cache_is_read(hub, tiny_checkpoint, monkeypatch, capsys, fault):
    shutil.copytree(tiny_checkpoint, hub.root / "someone/t5")
    online = open_checkpoint("someone/t5")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.5)
    hub.fault = lambda number: fault

    assert open_checkpoint("someone/t5").weight_files == online.weight_files
    notes = " ".join(capsys.readouterr().err.split())
    assert "asked once more" in notes and "only the cached files" in notes
    assert "not in Hugging Face's cache" in export_error("someone/other")


def test_a_gated_model_says_to_accept_its_terms(hub, tiny_checkpoint):
    shutil.copytree(tiny_checkpoint, hub.root / "gated/t5")
    assert "Accept its terms" in export_error("gated/t5")


@pytest.mark.parametrize("name", ["models/t5xxl_fp16.safetensors", "/no/such/folder"])
def test_an_unknown_model_is_refused_by_name(hub, name):
    assert f"'{name}' is not a file, a folder or a model" in export_error(name)


def test_a_server_for_an_unknown_model_says_so_and_leaves_nothing(hub, tmp_path):
    message = refusal("serve", "someone/t5-smal", "--port", 0, "--cache-dir", tmp_path / "cache")
    assert "'someone/t5-smal' is not a file, a folder or a model" in message
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("name", "pool_prompt"), [("hkunlp/instructor-base", False), ("someone/instructor", True)])
def test_instructor_leaves_the_prompt_out_by_its_name(hub, tiny_checkpoint, name, pool_prompt):
    folder = shutil.copytree(tiny_checkpoint, hub.root / name)
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    assert open_checkpoint(name).sentence.model.pool_prompt == pool_prompt
