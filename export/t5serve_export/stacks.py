"""Write an encoder's or a decoder's graph and weights into a new bundle, wherever the weights come from."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from t5serve.bundle.folder import DECODER, ENCODER, Bundle, checksum
from t5serve.bundle.manifest import Manifest, Precision
from t5serve_export.calibration import Calibration
from t5serve_export.graph.write import write_stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import step


def write_encoder(manifest: Manifest, weights: Mapping[str, Tensor], calibration: Calibration, folder: Path) -> None:
    with step("Writing the encoder"):
        with torch.device("meta"):
            encoder = Encoder(manifest.architecture)
        write_stack(encoder, weights, manifest.precision, calibration.encoder, folder, ENCODER)


def write_decoder(
    manifest: Manifest, weights: Mapping[str, Tensor], precision: Precision, calibration: Calibration, folder: Path
) -> Manifest:
    """Write the decoder, in place of any that the folder has. Returns the manifest with its precision."""
    assert manifest.decoding
    with step("Writing the decoder"):
        with torch.device("meta"):
            decoder = Decoder(manifest.decoding.architecture)
        for name in DECODER:
            (folder / name).unlink(missing_ok=True)
        write_stack(decoder, weights, precision, calibration.decoder, folder, DECODER)
    decoding = manifest.decoding.model_copy(update={"precision": precision})
    return manifest.model_copy(update={"decoding": decoding})


def open_unfinished(manifest: Manifest, folder: Path) -> Bundle:
    """The files that have been written, as a bundle that can be checked before its manifest is saved."""
    checksums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    return Bundle(folder, manifest.model_copy(update={"checksums": checksums}), mapped=True)
