"""Check a new bundle's decoder against transformers."""

import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.errors import SetupError
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve_export.verify.reference import DecoderReference
from t5serve_export.verify.samples import TARGET

TOLERANCE = 1e-3  # for fp32
MAX_MEAN_ERROR = 0.1  # for the other precisions, in nats


class DecoderAccuracyError(Exception):
    """The decoder fails its check in a reduced precision, where one changed token changes all that follow."""


def verify_decoder(bundle: Bundle, decoder: DecoderGraph, expected: DecoderReference) -> float:
    """Check the decoder on transformers' encoding, so that the error is the decoder's own."""
    assert bundle.manifest.decoding
    _check_target_ids(bundle, expected.target_ids)
    ids = np.array(expected.target_ids)
    shifted = np.append(bundle.manifest.decoding.start_id, ids[:-1])
    cache = decoder.open_cache(len(expected.encoding), len(ids))
    scores = []
    for part in (slice(0, 1), slice(1, 2), slice(2, None)):  # from nothing, one token on the cache, and many
        source = expected.encoding if part.start == 0 else None
        [output] = decoder.run([DecoderInput(cache, part.start, shifted[part], source, ids[part, None])])
        scores.append(output.scores[:, 0])
    cache.release()

    errors = np.abs(np.concatenate(scores) - expected.logprobs)
    error = float(errors.max())
    precision = bundle.manifest.decoding.precision
    if precision != "fp32" and not errors.mean() <= MAX_MEAN_ERROR:
        raise DecoderAccuracyError(f"In {precision} the decoder's log-probabilities are off by {errors.mean():.2f}.")
    if precision == "fp32" and not error <= TOLERANCE:
        raise SetupError(
            f"The exported decoder's log-probabilities differ from transformers' by {error:.1e}; "
            f"the limit is {TOLERANCE:.0e}."
        )
    return error


def _check_target_ids(bundle: Bundle, expected_ids: list[int]) -> None:
    tokenizer = Tokenizer(bundle, target=True)
    [encoding] = tokenizer.split([TARGET])
    ids = tokenizer.ids_of(encoding)
    if len(ids) > len(expected_ids) and (truncated := tokenizer.truncate(encoding, ids, len(expected_ids))):
        ids = truncated.ids
    if ids.tolist() != expected_ids:
        raise SetupError("The exported tokenizer gives other ids for a target than transformers does.")
