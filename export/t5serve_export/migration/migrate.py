"""The steps from an older bundle to one in today's format. They need no network and no checkpoint."""

import shutil
from pathlib import Path

import onnx
import torch

from t5serve.bundle import folder as bundle
from t5serve.bundle.folder import Bundle, StackFiles
from t5serve.bundle.manifest import FORMAT_VERSION, Precision
from t5serve.errors import SetupError
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import Session, open_session, probe_error
from t5serve_export.graph.pad_basis import model_benefits
from t5serve_export.graph.write import write_graphs
from t5serve_export.migration.stored_weights import stored_weights
from t5serve_export.model.blocks import Stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import step
from t5serve_export.stacks import open_unfinished, write_stacks
from t5serve_export.verify.pad_check import check_pad_basis

SAME_IN_EVERY_FORMAT = (bundle.TOKENIZER, bundle.TARGET_TOKENIZER, bundle.BIAS, bundle.MODULES)


def migrate(older: Bundle, folder: Path) -> None:
    """Write the older bundle into an empty folder. The manifest keeps the first export's check and vectors."""
    with step("Reading the bundle"):
        older.check_files()
    for name in SAME_IN_EVERY_FORMAT:
        if name in older.manifest.checksums:
            shutil.copyfile(older.folder / name, folder / name)

    fingerprints = [*older.manifest.migrated_from, older.fingerprint]
    changes = {"format_version": FORMAT_VERSION, "migrated_from": fingerprints}
    manifest = older.manifest.model_copy(update=changes)
    if older.manifest.format_version < 3:
        decoder_weights = stored_weights(older, "decoder") if manifest.decoding else {}
        write_stacks(manifest, stored_weights(older, "encoder"), decoder_weights, folder)
    else:
        _keep_weights(older, folder)

    with step("Checking it against the bundle's reference vectors"):
        migrated = open_unfinished(manifest, folder)
        session = open_session(migrated, DeviceOptions(device="cpu"))
        _check(migrated, session, older.folder)
        manifest = migrated.manifest
        if model_benefits(manifest.architecture):
            manifest = check_pad_basis(migrated, session, expected=None)
    bundle.write_manifest(folder, manifest)


def _keep_weights(older: Bundle, folder: Path) -> None:
    """Copy the weights of format 3, and write only its graphs again, so that nothing is rounded twice."""
    manifest = older.manifest
    with torch.device("meta"):
        stacks: list[tuple[Stack, StackFiles, Precision]] = [
            (Encoder(manifest.architecture), bundle.ENCODER, manifest.precision)
        ]
        if decoding := manifest.decoding:
            stacks.append((Decoder(decoding.architecture), bundle.DECODER, decoding.precision))
    with step("Copying the weights"):
        for model, files, precision in stacks:
            shutil.copyfile(older.folder / files.weights, folder / files.weights)
            initializers = onnx.load_from_string(older.read(files.graph)).graph.initializer
            write_graphs(model, [tensor for tensor in initializers if tensor.external_data], precision, folder, files)


def _check(migrated: Bundle, session: Session, original: Path) -> None:
    probe = migrated.manifest.probe
    assert probe is not None
    error = probe_error(session, probe)
    if not error <= probe.tolerance:
        raise SetupError(
            f"In today's format, the bundle in {original} is {error:.1%} off its reference vectors, and the limit is "
            f"{probe.tolerance:.1%}. Delete it and export the model again."
        )
