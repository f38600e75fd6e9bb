"""Check a new bundle from end to end: texts go through the code that will serve it, and through transformers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Manifest, Precision, Probe, Verification
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import RequestError, SetupError
from t5serve.results import EncodeResult
from t5serve.runtime.interface import Floats
from t5serve.runtime.probe import probe_error
from t5serve.runtime.session import Session
from t5serve_export.verify.decoder_check import verify_decoder
from t5serve_export.verify.reference import Batch, Reference

TOLERANCE = 1e-4  # for fp32

# For the other precisions. Rounding throws a rare token far off, so the bounds on the means are the tight ones.
MIN_MEAN_COSINE = 0.99
MAX_MEAN_DISTANCE = 0.12  # of a token's vector, as a share of its length. A cosine cannot see a wrong scale.
MAX_ENCODING_ERROR = 1.0  # as a share of the largest value
MAX_MOVED_ATTENTION = 0.08  # the share of a query's attention that goes to other keys, on average
MAX_PROBE_ERROR = 0.2


@dataclass(frozen=True)
class _Errors:
    """One number for each token of the texts."""

    largest: Floats
    distance: Floats
    cosine: NDArray[np.float64]
    largest_attention: Floats
    moved_attention: Floats


def check_bundle(bundle: Bundle, session: Session, reference: Reference) -> Manifest:
    """The bundle's manifest, with the errors that were measured and the probe for a server's own device."""
    verification = verify(bundle, session, reference)
    if reference.scored and session.decoder:
        error = verify_decoder(bundle, session.decoder, reference.scored)
        verification = verification.model_copy(update={"max_logprob_error": error})
    probe = _make_probe(session, bundle.manifest.precision, reference.short)
    return bundle.manifest.model_copy(update={"verification": verification, "probe": probe})


def verify(bundle: Bundle, session: Session, reference: Reference) -> Verification:
    precision = bundle.manifest.precision
    short, long = reference.short, reference.long
    with Engine(bundle, session, Limits(max_response_bytes=2**40)) as engine:
        by_text = _compare(engine, reference.prompt, short) + _compare(engine, reference.prompt, long)
        if bundle.manifest.tokenization.padding_side == "right":  # the only side that the engine pads
            by_text += _compare(engine, reference.prompt, short, padded=True)
    errors = _joined(by_text)

    largest_value = float(np.abs(long.encodings).max())
    if precision == "fp32":
        _check_exact(errors, largest_value)
    else:
        _check_rounded(errors, largest_value, precision)
    return Verification(
        method="onnxruntime on the CPU, against transformers in fp32",
        lengths=short.lengths + long.lengths,
        max_encoding_error=errors.largest.max(),
        max_attention_error=errors.largest_attention.max(),
        mean_token_cosine=errors.cosine.mean(),
    )


def cosines(ours: Floats, theirs: Floats) -> NDArray[np.float64]:
    """One for each row."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    return np.asarray(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))


def _encode(engine: Engine, prompt: str, batch: Batch, **options: Any) -> list[EncodeResult]:
    request = EncodeRequest(text=batch.texts, prompt=prompt, truncate=True, **options)
    try:
        return list(engine.encode(request).results())
    except RequestError as error:
        raise SetupError(f"The exported model does not run. {error}") from None


def _compare(engine: Engine, prompt: str, batch: Batch, *, padded: bool = False) -> list[_Errors]:
    options: dict[str, Any] = {"max_length": batch.max_length}
    if padded:
        options = {"pad_to": max(batch.lengths), "padding": "masked"}
    results = _encode(engine, prompt, batch, output_attentions=True, layers=[0, -1], **options)

    by_text = []
    for index, result in enumerate(results):
        n = max(batch.lengths) if padded else batch.lengths[index]
        if result.input_ids != batch.input_ids[index][:n]:
            raise SetupError("The exported tokenizer gives other ids than transformers does.")
        by_text.append(_measure(result, batch.encodings[index, :n], batch.attentions[index, ..., :n, :n]))
    return by_text


def _measure(result: EncodeResult, encoding: Floats, attentions: Floats) -> _Errors:
    assert result.encoding is not None and result.attentions is not None
    difference = result.encoding - encoding  # [n, d_model]
    attention_difference = np.abs(result.attentions - attentions)  # [layers, heads, n, n]
    return _Errors(
        largest=np.abs(difference).max(axis=1),
        distance=np.linalg.norm(difference, axis=1) / np.linalg.norm(encoding, axis=1),
        cosine=cosines(result.encoding, encoding),
        largest_attention=attention_difference.max(axis=(0, 1, 3)),
        moved_attention=attention_difference.sum(axis=3).mean(axis=(0, 1)) / 2,
    )


def _joined(by_text: list[_Errors]) -> _Errors:
    joined = {}
    for name in vars(by_text[0]):
        joined[name] = np.concatenate([getattr(errors, name) for errors in by_text])
    return _Errors(**joined)


def _check_exact(errors: _Errors, largest_value: float) -> None:
    """float32's rounding error grows with the values, and some checkpoints' encodings are far above 1."""
    encoding_error = errors.largest.max()
    attention_error = errors.largest_attention.max()
    if not (encoding_error <= TOLERANCE * max(1.0, largest_value) and attention_error <= TOLERANCE):
        raise SetupError(
            f"The exported model differs from transformers by {encoding_error:.1e} in its encodings and "
            f"{attention_error:.1e} in its attention weights; the limit is {TOLERANCE:.0e}."
        )


def _check_rounded(errors: _Errors, largest_value: float, precision: Precision) -> None:
    cosine = errors.cosine.mean()
    if not cosine >= MIN_MEAN_COSINE:
        raise _too_rough(precision, f"mean token cosine with fp32 is {cosine:.4f}, below {MIN_MEAN_COSINE}")
    bounds = [
        ("mean error in a token's encoding", errors.distance.mean(), MAX_MEAN_DISTANCE),
        ("largest error, as a share of its largest value,", errors.largest.max() / largest_value, MAX_ENCODING_ERROR),
        ("mean error in a token's attention weights", errors.moved_attention.mean(), MAX_MOVED_ATTENTION),
    ]
    for name, error, limit in bounds:
        if not error <= limit:
            raise _too_rough(precision, f"{name} is {error:.0%}, above {limit:.0%}")


def _too_rough(precision: Precision, cause: str) -> SetupError:
    return SetupError(f"In {precision} this model's {cause}. Use another --precision.")


def _make_probe(session: Session, precision: Precision, batch: Batch) -> Probe:
    """Two short texts of different lengths, so that the server's check goes through the padding mask."""
    input_ids = []
    means = []
    for index in (1, 2):
        length = batch.lengths[index]
        input_ids.append(batch.input_ids[index][:length])
        means.append(batch.encodings[index, :length].mean(axis=0).tolist())
    error = probe_error(session, Probe(input_ids=input_ids, means=means, tolerance=0))
    if not error <= MAX_PROBE_ERROR:
        raise _too_rough(precision, f"mean encoding is {error:.0%} off")
    # Another device rounds in another order. An overflow or a wrong kernel is off by far more.
    tolerance = 1e-3 if precision == "fp32" else max(0.05, 3 * error)
    return Probe(input_ids=input_ids, means=means, tolerance=tolerance)
