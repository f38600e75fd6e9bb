"""Prove the basis of the pads on this model, with a prompt that is padded as a diffusion pipeline pads it.

The kernel bounds each layer's error, but how much later layers magnify it depends on the weights.
"""

from functools import cache

import numpy as np

from t5serve.bundle.folder import ENCODER, Bundle, checksum
from t5serve.bundle.manifest import Manifest, Precision
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.session import Session
from t5serve_export.graph.pad_basis import remove_pad_basis
from t5serve_export.progress import note
from t5serve_export.verify import bounds
from t5serve_export.verify.samples import IMAGE_PROMPT, PADDED_LENGTH

# In a rounded precision, two equally good runs differ in their errors by up to this factor.
ROUNDING_SPREAD = 1.25


def check_pad_basis(bundle: Bundle, session: Session, expected: Floats | None) -> Manifest:
    """Take the basis out of the bundle's graph if it costs this model accuracy. Returns the manifest to save.

    `expected` is transformers' encoding. A migration has none, and compares with the bundle's own plain product.
    """
    manifest = bundle.manifest
    ids = _padded_ids(bundle)

    @cache
    def encode(*, pad_basis: bool) -> Floats:
        return session.encoder.run([EncoderInput(ids, pad_basis=pad_basis)])[0]["encoding"]

    if expected is None:
        expected = encode(pad_basis=False)
    error = _share_of_limit(encode(pad_basis=True), expected, manifest.precision)
    if error <= 1:
        return manifest
    # Some models' pads magnify any rounding, with a basis or without.
    if error <= ROUNDING_SPREAD * _share_of_limit(encode(pad_basis=False), expected, manifest.precision):
        return manifest

    note("A basis of this model's pads is not accurate enough, so a padded prompt will take as long as a full one.")
    remove_pad_basis(bundle.folder / ENCODER.graph)
    checksums = manifest.checksums | {ENCODER.graph: checksum(bundle.folder / ENCODER.graph)}
    return manifest.model_copy(update={"checksums": checksums})


def _padded_ids(bundle: Bundle) -> Integers:
    tokenizer = Tokenizer(bundle)
    [encoding] = tokenizer.split([IMAGE_PROMPT])
    ids = tokenizer.ids_of(encoding)
    return np.pad(ids, (0, PADDED_LENGTH - len(ids)), constant_values=bundle.manifest.tokenization.pad_id)


def _share_of_limit(ours: Floats, theirs: Floats, precision: Precision) -> float:
    """The error, as a share of the export's limit for that precision."""
    if precision == "fp32":
        return float(np.abs(ours - theirs).max() / (bounds.TOLERANCE * max(1.0, np.abs(theirs).max())))
    distances = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    return float(distances.mean() / bounds.MAX_MEAN_DISTANCE)
