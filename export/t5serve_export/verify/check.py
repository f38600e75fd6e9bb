"""Check a new bundle from end to end: texts go through the code that will serve it, and through transformers."""

from typing import Any

import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Manifest, Precision, Probe, Verification
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest, RerankRequest
from t5serve.errors import RequestError, SetupError
from t5serve.runtime.arrays import Floats
from t5serve.runtime.session import Session, probe_error
from t5serve_client.results import EncodeResult
from t5serve_export.verify import bounds
from t5serve_export.verify.decoder_check import verify_decoder
from t5serve_export.verify.pad_check import check_pad_basis
from t5serve_export.verify.reference import Batch, Reference
from t5serve_export.verify.samples import DOCUMENTS, QUERY


def check_bundle(bundle: Bundle, session: Session, reference: Reference) -> Manifest:
    """The bundle's manifest, with the errors that were measured and the probe for a server's own device."""
    verification = verify(bundle, session, reference)
    if reference.scored and session.decoder:
        error = verify_decoder(bundle, session.decoder, reference.scored)
        verification = verification.model_copy(update={"max_logprob_error": error})
    probe = _make_probe(session, bundle.manifest.precision, reference.short)
    manifest = bundle.manifest if reference.padded is None else check_pad_basis(bundle, session, reference.padded)
    return manifest.model_copy(update={"verification": verification, "probe": probe})


def verify(bundle: Bundle, session: Session, reference: Reference) -> Verification:
    precision = bundle.manifest.precision
    short, long = reference.short, reference.long
    with Engine(bundle, session, Limits(max_response_bytes=2**40)) as engine:
        try:
            by_text = _compare(engine, reference.prompt, short) + _compare(engine, reference.prompt, long)
            if bundle.manifest.tokenization.padding_side == "right":  # the only side that the engine pads
                by_text += _compare(engine, reference.prompt, short, padded=True)
            pooled = _encode(engine, reference.prompt, short, max_length=short.max_length, pooling="model")
            logits = _rerank(engine) if reference.logits is not None else None
        except RequestError as error:
            raise SetupError(f"The exported model does not run. {error}") from None
    errors = bounds.concatenate(by_text)

    largest_value = float(np.abs(long.encodings).max())
    if precision == "fp32":
        bounds.check_fp32(errors, largest_value)
    else:
        bounds.check_reduced_precision(errors, largest_value, precision)
    embeddings = np.stack([np.asarray(result.embedding) for result in pooled])
    bounds.check_pooled(embeddings, short.embeddings, precision)
    if logits is not None and reference.logits is not None:
        bounds.check_logits(logits, reference.logits, precision)
    return Verification(
        method="onnxruntime on the CPU, against transformers in fp32",
        lengths=short.lengths + long.lengths,
        max_encoding_error=errors.largest.max(),
        max_attention_error=errors.largest_attention.max(),
        mean_token_cosine=errors.cosine.mean(),
        max_embedding_error=np.abs(embeddings - short.embeddings).max(),
    )


def _encode(engine: Engine, prompt: str, batch: Batch, **options: Any) -> list[EncodeResult]:
    request = EncodeRequest(text=batch.texts, prompt=prompt, truncate=True, **options)
    return engine.run(request)


def _rerank(engine: Engine) -> Floats:
    request = RerankRequest(query=QUERY, texts=DOCUMENTS, truncate=True, raw_scores=True)
    return np.array([result.score for result in engine.run(request)], np.float32)


def _compare(engine: Engine, prompt: str, batch: Batch, *, padded: bool = False) -> list[bounds.TokenErrors]:
    options: dict[str, Any] = {"max_length": batch.max_length}
    if padded:
        options = {"pad_to": max(batch.lengths), "padding": "masked"}
    results = _encode(engine, prompt, batch, output_attentions=True, layers=[0, -1], **options)

    by_text = []
    for index, result in enumerate(results):
        n = max(batch.lengths) if padded else batch.lengths[index]
        if result.input_ids != batch.input_ids[index][:n]:
            raise SetupError("The exported tokenizer gives other ids than transformers does.")
        by_text.append(bounds.measure(result, batch.encodings[index, :n], batch.attentions[index, ..., :n, :n]))
    return by_text


def _make_probe(session: Session, precision: Precision, batch: Batch) -> Probe:
    """The reference vectors of two short texts. Their lengths differ, so a server's check goes through the mask."""
    input_ids = []
    means = []
    for index in (1, 2):
        length = batch.lengths[index]
        input_ids.append(batch.input_ids[index][:length])
        means.append(batch.encodings[index, :length].mean(axis=0).tolist())
    error = probe_error(session, Probe(input_ids=input_ids, means=means, tolerance=0))
    if not error <= bounds.MAX_POOLED_DISTANCE:
        raise bounds.accuracy_error(precision, f"mean encoding is {error:.0%} off")
    # Another device rounds in another order. An overflow or a wrong kernel is off by far more.
    tolerance = 1e-3 if precision == "fp32" else max(0.05, 3 * error)
    return Probe(input_ids=input_ids, means=means, tolerance=tolerance)
