"""The steps from an older bundle to one in today's format. They need no network and no checkpoint."""

import shutil
from pathlib import Path

from t5serve.bundle import folder as bundle
from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import FORMAT_VERSION
from t5serve.errors import SetupError
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session, probe_error
from t5serve_export.calibration import calibrate
from t5serve_export.migration.stored_weights import stored_weights
from t5serve_export.progress import step
from t5serve_export.stacks import open_unfinished, write_decoder, write_encoder

SAME_IN_EVERY_FORMAT = (bundle.TOKENIZER, bundle.TARGET_TOKENIZER, bundle.BIAS, bundle.MODULES)


def migrate(older: Bundle, folder: Path) -> None:
    """Fill an empty folder. The manifest keeps the first export's check and its reference vectors."""
    with step("Reading the bundle"):
        older.check_files()
    for name in SAME_IN_EVERY_FORMAT:
        if name in older.manifest.checksums:
            shutil.copyfile(older.folder / name, folder / name)

    fingerprints = [*older.manifest.migrated_from, older.fingerprint]
    changes = {"format_version": FORMAT_VERSION, "migrated_from": fingerprints}
    manifest = older.manifest.model_copy(update=changes)
    encoder_weights = stored_weights(older, "encoder")
    decoder_weights = stored_weights(older, "decoder") if manifest.decoding else {}
    calibration = calibrate(open_unfinished(manifest, folder), encoder_weights, decoder_weights)
    write_encoder(manifest, encoder_weights, calibration, folder)
    if manifest.decoding:
        manifest = write_decoder(manifest, decoder_weights, manifest.decoding.precision, calibration, folder)

    with step("Checking it against the bundle's reference vectors"):
        migrated = open_unfinished(manifest, folder)
        _check(migrated, older.folder)
    bundle.write_manifest(folder, migrated.manifest)


def _check(migrated: Bundle, original: Path) -> None:
    probe = migrated.manifest.probe
    assert probe is not None
    error = probe_error(open_session(migrated, DeviceOptions(device="cpu")), probe)
    if not error <= probe.tolerance:
        raise SetupError(
            f"In today's format, the bundle in {original} is {error:.1%} off its reference vectors, and the limit is "
            f"{probe.tolerance:.1%}. Delete it and export the model again."
        )
