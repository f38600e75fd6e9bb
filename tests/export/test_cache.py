"""The cache of bundles: when a model is exported again, and when an earlier bundle is used."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from click.testing import CliRunner

from t5serve import Model
from t5serve.bundle import cache, checksum_index, keys
from t5serve.bundle.cache import find_bundle
from t5serve.bundle.folder import ENCODER
from t5serve.bundle.keys import cache_key
from t5serve.bundle.options import ExportOptions, ExportUnavailable
from t5serve.cli import commands
from t5serve.errors import SetupError
from tests.support.reference import assert_close
from tests.support.serving import T5SERVE, live, refusal

RELEASED_BUNDLE = Path(__file__).parents[1] / "compatibility" / "bundles" / "t5"
RELEASED_KEY = "my--model-3ee28e8e4898997c"  # the first release's, for `small_folder` in int8


@pytest.fixture
def small_folder(tmp_path):
    (folder := tmp_path / "my.model").mkdir()
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "model.safetensors").write_text("weights")
    return folder


def test_a_cached_model_starts_with_no_network_and_no_torch(tiny_bundle, tmp_path):
    shutil.copytree(tiny_bundle, tmp_path / cache_key(ExportOptions(model="someone/t5")))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    with live("someone/t5", "--cache-dir", tmp_path, env=environment) as server:
        assert server.client.post("/encode", json={"text": "Hello"}).status_code == 200
        imported = {line.rpartition("|")[2].strip() for line in server.log.read_text().splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


def test_the_key_follows_content_options_and_the_exporters_revision(small_folder, monkeypatch):
    source = ExportOptions(model=str(small_folder))
    found = [cache_key(source)]
    assert cache_key(ExportOptions(model=f"{small_folder}/")) == found[0]
    (small_folder / "model.safetensors").write_text("other weights")
    found += map(cache_key, [source, ExportOptions(), ExportOptions(revision="v2"), ExportOptions(precision="int8")])
    monkeypatch.setattr(keys, "EXPORTER_REVISION", keys.SINGLE_FILE_REVISION + 1)
    found.append(cache_key(ExportOptions()))
    assert len(set(found)) == 6


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("t5.gguf", True),
        ("spiece.model", True),
        ("lora/adapter_model.safetensors", True),
        ("clip_l.safetensors", False),
        ("prompts.txt", False),
    ],
)
def test_a_single_files_key_follows_only_what_the_export_may_read(tmp_path, name, counts):
    (tmp_path / "lora").mkdir()
    (tmp_path / "t5.gguf").write_text("before")
    source = ExportOptions(model=str(tmp_path / "t5.gguf"), adapter=str(tmp_path / "lora"))
    before = cache_key(source)
    (tmp_path / name).write_text("after")
    assert (cache_key(source) != before) == counts


def test_a_files_key_follows_the_tokenizer_in_a_subfolder_beside_it(small_folder):
    (tokenizer := small_folder / "google/umt5-xxl").mkdir(parents=True)
    source = ExportOptions(model=str(small_folder / "model.safetensors"), tokenizer="google/umt5-xxl")
    before = cache_key(source)
    (tokenizer / "tokenizer.json").write_text("{}")
    assert cache_key(source) != before


def test_a_released_bundle_does_not_hide_a_refusal(small_folder, tmp_path, monkeypatch, exporter_in_process):
    released = shutil.copytree(RELEASED_BUNDLE, tmp_path / "cache" / RELEASED_KEY)
    source = ExportOptions(model=str(small_folder), precision="int8")
    with pytest.raises(SetupError, match="'gpt2'"):
        find_bundle(source, released.parent)

    monkeypatch.setattr(cache, "find_spec", lambda name: None)  # as in an image with no torch
    with pytest.raises(ExportUnavailable, match=f"{RELEASED_KEY} is in an older format"):
        find_bundle(source, released.parent)
    with pytest.raises(ExportUnavailable, match="must be exported, which needs torch"):
        find_bundle(ExportOptions(model=str(small_folder)), released.parent)


def test_an_option_that_contradicts_a_bundle_is_refused(tiny_bundle, tmp_path):
    with pytest.raises(SetupError, match="exported without --adapter"):
        find_bundle(ExportOptions(model=str(tiny_bundle), adapter="someone/lora"), tmp_path)
    with pytest.raises(SetupError, match=r"^--decoder contradicts .* exported without --decoder"):
        find_bundle(ExportOptions(model=str(tiny_bundle), decoder=True), tmp_path)


def test_export_fills_the_cache_once_and_prints_the_folder(tiny_checkpoint, tmp_path, exporter_in_process):
    command = ["export", str(tiny_checkpoint), "--cache-dir", str(tmp_path)]
    first, second = [CliRunner().invoke(commands, command, catch_exceptions=False) for _ in range(2)]
    assert first.stdout == second.stdout == f"{tmp_path / cache_key(ExportOptions(model=str(tiny_checkpoint)))}\n"
    assert "Exporting" in first.stderr and "Exporting" not in second.stderr
    assert "is a bundle already" in refusal("export", first.stdout.strip(), "--output", tmp_path / "again")


def test_an_adapters_key_follows_the_base_model_that_it_names(small_folder, tmp_path):
    (adapter := tmp_path / "lora").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(small_folder)}))
    before = cache_key(ExportOptions(model=str(adapter)))
    (small_folder / "model.safetensors").write_text("other weights")
    assert cache_key(ExportOptions(model=str(adapter))) != before


def test_the_key_follows_the_file_that_filename_names(small_folder):
    source = ExportOptions(model=str(small_folder), filename="t5.gguf")
    found = set()
    for content in ("before", "after"):
        (small_folder / "t5.gguf").write_text(content)
        found.add(cache_key(source))
    assert len(found) == 2


def test_the_key_follows_an_adapter_that_is_one_file(small_folder, tmp_path):
    adapter = tmp_path / "style.safetensors"
    found = set()
    for content in ("before", "after"):
        adapter.write_text(content)
        found.add(cache_key(ExportOptions(model=str(small_folder), adapter=str(adapter))))
    assert len(found) == 2


@pytest.fixture
def cached(tiny_bundle, tmp_path):
    """The folder of a bundle for "someone/t5", in the cache `tmp_path`."""
    return shutil.copytree(tiny_bundle, tmp_path / cache_key(ExportOptions(model="someone/t5")))


def is_mapped(path):
    return str(path) in [mapping.path for mapping in psutil.Process().memory_maps()]


def test_cached_weights_are_mapped_and_outlive_their_removal(cached, tmp_path):
    with Model("someone/t5", cache_dir=tmp_path) as model:
        assert is_mapped(cached / ENCODER.weights)
        [before] = model.encode("Hello")
        CliRunner().invoke(commands, ["cache", "remove", cached.name, "--cache-dir", tmp_path], catch_exceptions=False)
        assert not cached.exists()
        assert_close(model.encode("Hello")[0].encoding, before.encoding, 0)


def test_a_bundle_that_is_named_or_linked_is_copied(cached, tmp_path):
    own = cached.rename(tmp_path / "own")
    cached.symlink_to(own)
    with Model(own), Model("someone/t5", cache_dir=tmp_path):
        assert not is_mapped(own / ENCODER.weights)


@pytest.mark.parametrize("damage", [lambda content: content[:-1] + bytes([content[-1] ^ 1]), lambda content: b""])
def test_damaged_weights_in_the_cache_are_refused(cached, tmp_path, damage, monkeypatch):
    monkeypatch.setattr(checksum_index, "MIN_AGE_SECONDS", -1)  # so that the first start notes the checksum
    Model("someone/t5", cache_dir=tmp_path).close()
    weights = cached / ENCODER.weights
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(SetupError, match=r"damaged: encoder\.weights"):
        find_bundle(ExportOptions(model="someone/t5"), tmp_path).read_weights(ENCODER.weights)


def test_a_source_file_is_hashed_again_only_if_it_is_new_or_has_changed(tiny_bundle, tmp_path, monkeypatch):
    (weights := tmp_path / "t5.gguf").write_text("before")
    options = ExportOptions(model=str(weights))
    folder = shutil.copytree(tiny_bundle, tmp_path / "cache" / cache_key(options))
    hashed = Mock(wraps=checksum_index.checksum)
    monkeypatch.setattr(checksum_index, "checksum", hashed)
    for min_age, total_hashed in [(1000, 1), (1000, 2), (-1, 3), (-1, 3)]:
        monkeypatch.setattr(checksum_index, "MIN_AGE_SECONDS", min_age)
        assert find_bundle(options, folder.parent).folder == folder
        assert hashed.call_count == total_hashed

    before = weights.stat()
    while weights.stat().st_ctime_ns == before.st_ctime_ns:
        weights.write_text("after!")
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    other_folder = shutil.copytree(tiny_bundle, folder.parent / cache_key(options))
    assert find_bundle(options, folder.parent).folder == other_folder


def test_a_read_only_cache_serves_what_it_holds_and_names_the_remedy(cached, small_folder, tmp_path):
    def run_read_only(*arguments):
        mount = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path, *arguments]
        variables = os.environ | {"T5SERVE_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, capture_output=True, text=True, env=variables)

    if not shutil.which("unshare") or run_read_only("true").returncode:
        pytest.skip("unshare cannot make a read-only mount here")
    assert run_read_only(*T5SERVE, "export", "someone/t5").stdout == f"{cached}\n"
    assert "read-only. Name another --cache-dir" in run_read_only(*T5SERVE, "export", small_folder).stderr
    assert "Name another --output" in run_read_only(*T5SERVE, "export", small_folder, "-o", tmp_path / "a/b").stderr
    assert "nothing was removed" in run_read_only(*T5SERVE, "cache", "remove", cached.name).stderr
