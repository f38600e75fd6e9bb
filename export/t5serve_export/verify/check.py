"""Check a new bundle against transformers, through the code that will serve it."""

import numpy as np
from numpy.typing import NDArray

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Precision, Probe, Verification
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.errors import RequestError, SetupError
from t5serve.runtime.interface import DecoderInput, Floats
from t5serve.runtime.probe import probe_error
from t5serve.runtime.provider import CPU_PROVIDER
from t5serve.runtime.session import Session
from t5serve_export.verify.reference import TARGET, Expected, Scored, check_length
from t5serve_export.verify.samples import CHECK

TOLERANCE = 1e-4  # for fp32
DECODER_TOLERANCE = 1e-3
# For the other precisions these are sanity checks. A cosine cannot see a wrong scale; the probe's distance can.
COSINE_FLOOR = 0.99
PROBE_CEILING = 0.2


def cosines(ours: Floats, theirs: Floats) -> NDArray[np.float64]:
    """One for each row."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    return np.asarray(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))


def verify(bundle: Bundle, session: Session, expected: list[Expected]) -> Verification:
    max_length = check_length(bundle.manifest.architecture.max_length)
    request = EncodeRequest(
        text=CHECK, max_length=max_length, truncate=True, prompt="", output_attentions=True, layers=[0, -1]
    )
    with Engine(bundle, session, Limits(max_response_bytes=2**40)) as engine:
        try:
            results = list(engine.encode(request).results())
        except RequestError as error:
            raise SetupError(f"The exported model does not run. {error}") from None
    if [result.input_ids for result in results] != [text.input_ids for text in expected]:
        raise SetupError("The exported tokenizer gives other ids than transformers does.")

    precision = bundle.manifest.precision
    runner = "onnxruntime on the CPU" if session.provider == CPU_PROVIDER else f"torch with {precision} rounding"
    ours = np.concatenate([np.asarray(result.encoding) for result in results])
    theirs = np.concatenate([text.encoding for text in expected])
    found = Verification(
        method=f"{runner}, against transformers in fp32",
        lengths=[len(text.input_ids) for text in expected],
        max_encoding_error=np.abs(ours - theirs).max(),
        max_attention_error=max(
            np.abs(np.asarray(result.attentions) - text.attentions).max()
            for result, text in zip(results, expected, strict=True)
        ),
        mean_token_cosine=cosines(ours, theirs).mean(),
    )
    if precision == "fp32":
        _check_exact(found, scale=max(1.0, np.abs(theirs).max()))
    elif not found.mean_token_cosine >= COSINE_FLOOR:
        raise SetupError(
            f"In {precision} this model's mean token cosine with fp32 is {found.mean_token_cosine:.4f}, below the "
            f"floor of {COSINE_FLOOR}. Use another --precision."
        )
    return found


def _check_exact(found: Verification, scale: float) -> None:
    """float32's rounding error grows with the values, and some checkpoints' encodings are far above 1."""
    if not (found.max_encoding_error <= TOLERANCE * scale and found.max_attention_error <= TOLERANCE):
        raise SetupError(
            f"The exported model differs from transformers by {found.max_encoding_error:.1e} in its encodings and "
            f"{found.max_attention_error:.1e} in its attention weights; the limit is {TOLERANCE:.0e}."
        )


def make_probe(session: Session, precision: Precision, expected: list[Expected]) -> Probe:
    """Two short texts of different lengths, so that the server's check goes through the padding mask."""
    texts = expected[1:3]
    probe = Probe(
        input_ids=[text.input_ids for text in texts],
        means=[text.encoding.mean(axis=0).tolist() for text in texts],
        tolerance=0,
    )
    # Another device rounds in another order. An overflow or a wrong kernel is off by far more.
    error = probe_error(session, probe)
    if not error <= PROBE_CEILING:
        raise SetupError(f"In {precision} this model's mean encoding is {error:.0%} off. Use another --precision.")
    return probe.model_copy(update={"tolerance": 1e-3 if precision == "fp32" else max(0.05, 3 * error)})


def verify_decoder(bundle: Bundle, session: Session, expected: Scored) -> float:
    """Given transformers' encoding, so that the error is the decoder's own in every precision of the encoder."""
    assert bundle.manifest.decoding
    tokenizer = Tokenizer(bundle, target=True)
    [encoding] = tokenizer.split([TARGET])
    ids = tokenizer.ids_of(encoding)
    if len(ids) > len(expected.target_ids) and (cut := tokenizer.cut(encoding, ids, len(expected.target_ids))):
        ids = cut.ids
    if ids.tolist() != expected.target_ids:
        raise SetupError("The exported tokenizer gives other ids for a target than transformers does.")
    assert session.decoder
    read = np.append(bundle.manifest.decoding.start_id, ids[:-1])
    cache = session.decoder.open_cache(len(expected.encoding), len(ids))
    scores = []
    for part in (slice(0, 1), slice(1, 2), slice(2, None)):  # from nothing, one token on the cache, and many
        source = expected.encoding if part.start == 0 else None
        [output] = session.decoder.run([DecoderInput(cache, part.start, read[part], source, ids[part, None])])
        scores.append(output.scores[:, 0])
    error = float(np.abs(np.concatenate(scores) - expected.logprobs).max())
    if not error <= DECODER_TOLERANCE:
        raise SetupError(
            f"The exported decoder's log-probabilities differ from transformers' by {error:.1e}; "
            f"the limit is {DECODER_TOLERANCE:.0e}."
        )
    return error
