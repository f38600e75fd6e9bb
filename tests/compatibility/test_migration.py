"""An older bundle is migrated: into the cache, with no checkpoint, and only if it then gives its own numbers."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from t5serve.bundle import cache
from t5serve.bundle.cache import find_bundle
from t5serve.bundle.folder import Bundle, write_manifest
from t5serve.bundle.keys import EXPORTER_REVISION
from t5serve.bundle.options import ExportOptions, ExportUnavailable
from t5serve.cli import commands
from t5serve.errors import SetupError
from t5serve_export.migration.stored_weights import stored_weights
from tests.support.serving import error_of, in_process

HERE = Path(__file__).parent
STORED = [*sorted(HERE.glob("bundles/*")), *sorted(HERE.glob("format-[23]/*"))]
# Both releases cached the bundle of this source under this stem.
SOURCE = ExportOptions(model="example/tiny-t5", decoder=True, revision="v1")
STEM = "example--tiny-t5-615e2452e869af60"

pytestmark = pytest.mark.usefixtures("exporter_in_process")


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_every_stored_bundle_opens_whole(bundle_of, folder):
    """The migration itself compares the encoder with the reference vectors."""
    older, migrated = Bundle.open(folder), Bundle.open(bundle_of(folder))

    assert migrated.is_current and not older.is_current
    changed = {"format_version", "checksums", "migrated_from"}
    assert migrated.manifest.model_dump(exclude=changed) == older.manifest.model_dump(exclude=changed)
    assert older.manifest.checksums.keys() <= migrated.manifest.checksums.keys()


@pytest.mark.parametrize(
    ("folder", "fingerprint"), [("bundles/t5", "9e9931690c6ea7f9"), ("format-2/t5", "a57a196c7cc229d5")]
)
def test_it_records_the_fingerprint_that_the_last_release_gave(bundle_of, folder, fingerprint):
    assert Bundle.open(bundle_of(HERE / folder)).manifest.migrated_from == [fingerprint]


@pytest.mark.parametrize("name", ["t5-int8", "t5-bf16"])
def test_the_weights_of_format_3_carry_over_as_they_are(bundle_of, name):
    older, migrated = files_of(HERE / "format-3" / name), files_of(bundle_of(HERE / "format-3" / name))
    assert {name for name in older if migrated[name] != older[name]} == {
        name for name in older if name.endswith((".onnx", "t5serve.json"))
    }


@pytest.mark.parametrize(
    ("folder", "status"),
    [("bundles/sentence", 422), ("format-3/from-format-1", 422), ("bundles/t5", 200), ("format-2/t5-int8", 200)],
)
def test_feed_forward_activations_that_format_1_rescaled_are_refused(bundle_of, folder, status):
    with in_process(bundle_of(HERE / folder)) as client:
        edit = {"site": "ffn", "layer": 0, "add": [0] * client.get("/info").json()["d_ff"]}
        for fields in ({"output_ffn": True}, {"edits": [edit]}):
            response = client.post("/encode", json={"text": "a", **fields})
            assert response.status_code == status
            assert ("rescaled" in response.text) == (status == 422)


def test_vectors_that_format_1_stored_once_or_not_at_all_come_back():
    """An untrained model's norms are all ones, and its biases all zeros."""
    weights = stored_weights(Bundle.open(HERE / "bundles/untrained"), "decoder")

    assert torch.equal(weights["layers.0.around_cross_attention.norm.weight"], torch.ones(16))
    assert torch.equal(weights["layers.0.cross_attention.key.bias"], torch.zeros(16))
    assert weights["head.bias"].std() > 0.5


def test_a_bert_of_format_1_goes_on_without_segments(bundle_of):
    with in_process(bundle_of(HERE / "bundles/bert-fp16")) as client:
        response = client.post("/encode", json={"input_ids": [2, 7, 3], "token_type_ids": [0, 1, 1]})
    assert error_of(response, 422)["code"] == "unsupported_output"


def test_a_named_bundle_is_migrated_once_and_left_as_it_was(tmp_path, monkeypatch):
    original = shutil.copytree(HERE / "format-2/sentence", tmp_path / "models" / "mine")
    migrated = find_bundle(ExportOptions(model=str(original), precision="fp32"), tmp_path / "cache")

    assert migrated.is_current and migrated.folder.parent == tmp_path / "cache"
    assert files_of(original) == files_of(HERE / "format-2/sentence")
    assert list(original.parent.iterdir()) == [original]
    monkeypatch.setattr(cache, "find_spec", lambda name: None)  # as in Compose's server
    assert find_bundle(ExportOptions(model=str(original)), tmp_path / "cache") == migrated
    with pytest.raises(SetupError, match="--decoder contradicts"):
        find_bundle(ExportOptions(model=str(original), decoder=True), tmp_path / "cache")


def test_a_cached_bundle_is_migrated_though_its_checkpoint_could_be_exported(tiny_checkpoint, tmp_path):
    source = ExportOptions(model=str(tiny_checkpoint))
    stem = cache.cache_key(source).partition(".")[0]
    original = shutil.copytree(HERE / "format-2/t5", tmp_path / f"{stem}.2.{EXPORTER_REVISION}")

    assert find_bundle(source, tmp_path).manifest.migrated_from == [Bundle.open(original).fingerprint]
    assert files_of(original) == files_of(HERE / "format-2/t5")


def test_what_an_uncorrected_exporter_cached_is_migrated_only_until_an_export_is_possible(
    tiny_checkpoint, tmp_path, monkeypatch
):
    source = ExportOptions(model=str(tiny_checkpoint))
    shutil.copytree(HERE / "bundles/t5", tmp_path / cache.cache_key(source).partition(".")[0])

    def unavailable(source):
        raise ExportUnavailable("The Hub is out of reach.")

    with monkeypatch.context() as offline:
        offline.setattr("t5serve_export.__main__.fetch_checkpoint", unavailable)
        migrated = find_bundle(source, tmp_path)
        assert migrated.is_current and migrated.manifest.model == "t5"
        offline.setattr(cache, "find_spec", lambda name: None)
        assert find_bundle(source, tmp_path) == migrated
    assert find_bundle(source, tmp_path).manifest.model == "tiny"


def test_without_torch_the_error_has_the_command_to_run(tmp_path, monkeypatch):
    cache_dir = tmp_path / "my cache"
    shutil.copytree(HERE / "format-2/t5", cache_dir / f"{STEM}.2.4")
    with monkeypatch.context() as server, pytest.raises(ExportUnavailable, match="must be migrated") as refusal:
        server.setattr(cache, "find_spec", lambda name: None)
        find_bundle(SOURCE, cache_dir)

    program, *arguments = shlex.split(str(refusal.value).partition("run: ")[2])
    assert program == "t5serve"
    printed = CliRunner().invoke(commands, arguments, catch_exceptions=False).stdout
    monkeypatch.setattr(cache, "find_spec", lambda name: None)
    assert printed == f"{find_bundle(SOURCE, cache_dir).folder}\n"


def test_export_writes_a_migrated_bundle_where_it_is_told(tmp_path):
    cache.export(ExportOptions(model=str(HERE / "format-2/sentence")), tmp_path / "new")
    assert Bundle.open(tmp_path / "new").is_current


def with_other_vectors(folder):
    manifest = Bundle.open(folder).manifest
    probe = manifest.probe.model_copy(update={"means": manifest.probe.means[::-1]})
    write_manifest(folder, manifest.model_copy(update={"probe": probe}))


def with_a_flipped_bit(folder):
    weights = bytearray((folder / "decoder.weights").read_bytes())
    weights[100] ^= 1
    (folder / "decoder.weights").write_bytes(weights)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(with_other_vectors, "off its reference vectors"), (with_a_flipped_bit, "decoder.weights does not match")],
)
def test_a_bundle_that_comes_out_wrong_is_not_kept(tmp_path, spoil, cause):
    original = shutil.copytree(HERE / "format-2/t5", tmp_path / "t5")
    spoil(original)

    with pytest.raises(SetupError, match=cause):
        find_bundle(ExportOptions(model=str(original)), tmp_path / "cache")
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())
