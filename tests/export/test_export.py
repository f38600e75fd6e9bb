"""`t5serve export`, and what it leaves on disk."""

import json
import os
import shutil
import signal
import subprocess

import pytest
import safetensors.torch
import torch

from t5serve.bundle.cache import export
from t5serve.bundle.folder import Bundle
from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export.checkpoint.loader import fetch_checkpoint
from t5serve_export.checkpoint.weights import stack_weights
from t5serve_export.staging import locked
from tests.compatibility.second_program import BUNDLES
from tests.export.helpers import export_error
from tests.support.reference import assert_close
from tests.support.serving import T5SERVE, encode, in_process, live, on_a_full_disk, refusal, wait_until

# A migration puts its bundle in place as any export does, and need not wait for transformers to be imported.
QUICK_SOURCE = BUNDLES / "t5"


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.endswith(".lock"))


def test_two_exports_at_once_give_one_whole_bundle(tmp_path, exporter_in_process):
    output = tmp_path / "out dir" / "bundle"
    with subprocess.Popen([*T5SERVE, "export", QUICK_SOURCE, "--output", output]) as first:
        wait_until(output.with_name(".bundle.partial").exists)
        export(ExportOptions(model=str(QUICK_SOURCE)), output)
    assert first.returncode == 0
    assert visible(output.parent) == ["bundle"]
    with in_process(output) as client:
        assert encode(client, text="Hello")[0]["tokens"] == ["▁Hello", "</s>"]


def test_a_bundle_names_no_path_and_can_be_moved(tiny_checkpoint, tmp_path, exporter_in_process):
    checkpoint, output = shutil.copytree(tiny_checkpoint, tmp_path / "tiny"), tmp_path / "bundle"
    export(ExportOptions(model=str(checkpoint)), output)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in output.iterdir())

    shutil.rmtree(checkpoint)
    with live(output.rename(tmp_path / "moved")) as server:
        assert encode(server.client, text="Hello", pooling="mean")[0]["embedding"].shape == (32,)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_export_leaves_the_existing_bundle_alone(tiny_bundle, tmp_path, how):
    output = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    with subprocess.Popen([*T5SERVE, "export", QUICK_SOURCE, "-o", output], start_new_session=True) as process:
        wait_until((tmp_path / ".bundle.partial").exists)
        os.killpg(process.pid, how) if how == signal.SIGKILL else process.terminate()
    assert process.returncode != 0
    assert Bundle.open(output).manifest == Bundle.open(tiny_bundle).manifest
    if how == signal.SIGTERM:
        wait_until(lambda: visible(tmp_path) == ["bundle"])


def test_an_export_replaces_nothing_but_a_bundle(tiny_checkpoint, tmp_path, exporter_in_process):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SetupError, match=r"holds notes\.txt"):
        export(ExportOptions(model=str(tiny_checkpoint)), tmp_path)
    with pytest.raises(SetupError, match="is a file"):
        export(ExportOptions(model=str(tiny_checkpoint)), tmp_path / "notes.txt")
    assert visible(tmp_path) == ["notes.txt"]


def test_a_bundle_that_a_killed_export_had_moved_aside_comes_back(tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle, tmp_path / ".bundle.replaced")
    with locked(tmp_path / "bundle"):
        Bundle.open(tmp_path / "bundle").check_files()
    assert visible(tmp_path) == ["bundle"]


def test_a_full_disk_gets_one_line_and_leaves_nothing(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    full_disk = on_a_full_disk(20_000)  # the tokenizer fits, and the weights do not
    assert "does not fit" in refusal("export", QUICK_SOURCE, "--output", disk / "bundle", **full_disk)
    assert visible(disk) == []


def test_a_bundle_of_links_to_other_folders_loads(tiny_bundle, tiny, tmp_path):
    """As in Hugging Face's cache, or a Kubernetes volume."""
    (linked := tmp_path / "bundle").mkdir()
    for index, file in enumerate(tiny_bundle.iterdir()):
        (tmp_path / str(index)).mkdir()
        (linked / file.name).symlink_to(shutil.copy(file, tmp_path / str(index) / "blob"))
    with in_process(linked) as client:
        assert_close(encode(client, text="Hello")[0]["encoding"], encode(tiny, text="Hello")[0]["encoding"], 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("encoder.final_layer_norm.weight"), "lacks 1"),
        (lambda tensors: tensors.update({"encoder.adapter.weight": torch.ones(1)}), "encoder.adapter.weight"),
        (lambda tensors: tensors.update({"shared.weight": torch.ones(3, 3)}), "has the shape"),
    ],
)
def test_a_missing_or_unexpected_tensor_stops_the_export(tiny_checkpoint, tmp_path, change, cause):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "changed")
    tensors = safetensors.torch.load_file(tiny_checkpoint / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match=cause):
        stack_weights(fetch_checkpoint(ExportOptions(model=str(folder))), "encoder")


def test_the_exporters_process_gives_its_refusal_as_one_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "'gpt2'" in refusal("serve", tmp_path, "--port", 0, "--cache-dir", tmp_path / "cache")


@pytest.mark.parametrize("model_type", ["longt5", "t5gemma"])
def test_another_architecture_is_refused_by_name(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert f"'{model_type}'" in export_error(tmp_path)
