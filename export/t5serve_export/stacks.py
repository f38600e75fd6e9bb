"""Write an encoder's or a decoder's graph and weights into a new bundle, wherever the weights come from."""

from pathlib import Path

import torch

from t5serve.bundle.folder import DECODER, ENCODER, Bundle, checksum
from t5serve.bundle.manifest import Decoding, Manifest
from t5serve_export.calibration import InputSizes, Weights, calibrate
from t5serve_export.graph.write import write_stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import step


def write_stacks(manifest: Manifest, encoder_weights: Weights, decoder_weights: Weights, folder: Path) -> None:
    """Write the encoder and any decoder, into a folder that has the tokenizers and the bias."""
    encoder_sizes, decoder_sizes = calibrate(open_unfinished(manifest, folder), encoder_weights, decoder_weights)
    with step("Writing the encoder"):
        with torch.device("meta"):
            encoder = Encoder(manifest.architecture)
        write_stack(encoder, encoder_weights, manifest.precision, encoder_sizes, folder, ENCODER)
    if manifest.decoding:
        write_decoder(manifest.decoding, decoder_weights, decoder_sizes, folder)


def write_decoder(decoding: Decoding, weights: Weights, input_sizes: InputSizes, folder: Path) -> None:
    """Write the decoder, in place of any that the folder has."""
    with step("Writing the decoder"):
        with torch.device("meta"):
            decoder = Decoder(decoding.architecture)
        for name in DECODER:
            (folder / name).unlink(missing_ok=True)
        write_stack(decoder, weights, decoding.precision, input_sizes, folder, DECODER)


def open_unfinished(manifest: Manifest, folder: Path) -> Bundle:
    """The files that have been written, as a bundle that can be checked before its manifest is saved."""
    checksums = {path.name: checksum(path) for path in sorted(folder.iterdir())}
    return Bundle(folder, manifest.model_copy(update={"checksums": checksums}), mapped=True)
