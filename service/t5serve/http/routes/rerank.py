"""Reranking, in the two forms that clients know: text-embeddings-inference's (TEI's) and Cohere's."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import orjson
from fastapi import FastAPI, Request, Response
from pydantic import Field

from t5serve.engine.engine import Engine
from t5serve.engine.fields import OVERLAP, Body, Count, CountOrZero, Many, NonEmpty, String, examples
from t5serve.engine.requests import RerankRequest
from t5serve.errors import RequestError
from t5serve.http import openapi
from t5serve.http.context import RequestContext
from t5serve.http.inference import Inference, infer
from t5serve.http.parsing import parse_request
from t5serve.http.responses import json_response
from t5serve.http.schemas import Schema
from t5serve_client.errors import brief
from t5serve_client.results import RerankResult

Direction = Literal["right", "left", "Right", "Left"]  # TEI takes both spellings
Document = dict[str, Any]


class RerankBody(Body):
    """Give `texts` for TEI's reply, or `documents` for Cohere's. Every option works with both."""

    model_config = examples(
        {"query": "Who wrote Faust?", "texts": ["Paris is in France.", "Goethe wrote Faust."]},
        {"query": "Who wrote Faust?", "documents": ["Paris is in France.", "Goethe wrote Faust."], "top_n": 1},
    )
    entry_depths: ClassVar = {"texts": 0, "documents": 0}

    query: String = Field(description="What is searched for. It is never truncated.")
    texts: Many[String] | None = Field(None, description="The documents to score.")
    documents: Many[String | Document] | None = Field(
        None, description="The documents to score: strings, or objects that have the `rank_fields`."
    )
    rank_fields: NonEmpty[String] | None = Field(
        None, max_length=64, description="The fields of an object to read, joined by newlines. Default: `text`."
    )
    top_n: Count | None = Field(None, description="Return only this many of the best. Default: all.")
    truncate: bool | None = Field(
        None,
        description="Truncate a document that does not fit, instead of refusing it. "
        "Default: false, or the server's --truncate.",
    )
    max_tokens_per_doc: Count | None = Field(None, description="Read only this many tokens of each document.")
    window: Count | None = Field(
        None, description="Read each document in windows of up to this many of its tokens. The best gives its score."
    )
    overlap: CountOrZero | None = Field(None, description=OVERLAP)
    raw_scores: bool | None = Field(None, description="Return logits in place of scores from 0 to 1. Default: false.")
    return_text: bool | None = Field(None, description="Return each document beside its score. Default: false.")
    return_documents: bool | None = Field(None, description="The same as `return_text`.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    truncation_direction: Direction | None = Field(None, description="Only `right` is supported.")
    max_chunks_per_doc: int | None = Field(None, description="Refused: use `window`.")
    priority: int | None = Field(None, description="Only 0 is supported: all requests take turns.")
    relevant_spans: dict[str, Any] | None = Field(None, description='Only `{"mode": "disabled"}` is supported.')


INDEX: Any = Field(description="The document's index in the request.")
SCORE: Any = Field(description="From 0 to 1, unless `raw_scores`. Higher is more relevant.")


class Rank(Schema):
    index: int = INDEX
    score: float = SCORE
    text: str = Field("", description="Present only with `return_text`.")


class CohereRank(Schema):
    index: int = INDEX
    relevance_score: float = SCORE
    document: Document = Field({}, description="Present only with `return_documents`. A string becomes its `text`.")


class CohereTokens(Schema):
    input_tokens: int = Field(description="Of all pairs of the query and a document, as the model read them.")


class CohereMeta(Schema):
    tokens: CohereTokens = Field(description="The tokens that were read.")


class CohereRanking(Schema):
    id: str = Field(description="The request's id, as in `X-Request-Id`.")
    results: list[CohereRank] = Field(description="Best first.")
    meta: CohereMeta = Field(description="What the request took.")


def add_rerank_routes(app: FastAPI, engine: Engine) -> None:
    add_rerank_route(app, engine, "/rerank", name="rerank")
    add_rerank_route(app, engine, "/v1/rerank", name="rerank_v1")
    add_rerank_route(app, engine, "/v2/rerank", name="rerank_v2")


def add_rerank_route(app: FastAPI, engine: Engine, path: str, name: str) -> None:
    @app.post(path, name=name, **openapi.inference(RerankBody, list[Rank] | CohereRanking))
    async def rerank(request: Request) -> Response:
        """Score documents against a query, best first. Needs a BERT cross-encoder, or monoT5 with `--decoder`."""
        context: RequestContext = request.state.context
        body = await parse_request(request, RerankBody, engine.limits)
        translated = _translate(engine, body)
        if body.documents is not None:
            context.param_names = {"texts": "documents"}
        inference = Inference()
        if translated.texts or engine.info.reranker is None:  # the engine says why this model is no reranker
            inference = await infer(engine, context, translated)
        if body.documents is None:
            return await context.offload(inference.serialize_cost, _write_as_tei, body, inference)
        return await context.offload(inference.serialize_cost, _write_as_cohere, body, inference, context.id)


def _translate(engine: Engine, body: RerankBody) -> RerankRequest:
    _refuse_unsupported(body)
    if (body.texts is None) == (body.documents is None):
        raise RequestError("invalid_value", "Give either texts or documents.", param="texts")
    texts = body.texts or []
    if body.documents is not None:
        engine.limits.check_count(len(body.documents), "documents")
        texts = _read_documents(body.documents, body.rank_fields or ["text"])
    return RerankRequest.model_construct(
        query=body.query,
        texts=texts,
        truncate=body.truncate,
        max_document_tokens=body.max_tokens_per_doc,
        window=body.window,
        overlap=body.overlap,
        raw_scores=bool(body.raw_scores),
    )


def unsupported(param: str, reason: str, *remedies: str) -> RequestError:
    """The error for an option of TEI's or Cohere's whose effect this server cannot give."""
    cause = f"This {param} is not supported: {reason}."
    return RequestError("invalid_value", cause, "leave it out", *remedies, param=param)


def _refuse_unsupported(body: RerankBody) -> None:
    if body.truncation_direction in ("left", "Left"):
        raise unsupported("truncation_direction", "a document is truncated at its end")
    if body.max_chunks_per_doc is not None:
        raise unsupported("max_chunks_per_doc", "all of a document is read", "split long documents with window")
    if body.priority:
        raise unsupported("priority", "all requests take turns")
    if body.relevant_spans is not None and body.relevant_spans.get("mode") != "disabled":
        raise unsupported("relevant_spans", "the model gives one score for a whole document")


def _read_documents(documents: list[str | Document], rank_fields: list[str]) -> list[str]:
    texts = []
    for index, document in enumerate(documents):
        if isinstance(document, str):
            texts.append(document)
            continue
        parts = []
        for name in dict.fromkeys(rank_fields):
            part = document.get(name)
            if not isinstance(part, str):
                cause = f"has no string in the field {brief(name)}."
                remedies = ("add it", "name the fields to read in rank_fields")
                raise RequestError("invalid_value", cause, *remedies, param="documents", index=index)
            parts.append(part)
        texts.append("\n".join(parts))
    return texts


def _best_first(body: RerankBody, results: Iterable[RerankResult]) -> list[RerankResult]:
    """The `top_n` results, sorted by score. Documents with equal scores keep their order."""
    return sorted(results, key=lambda result: -result.score)[: body.top_n]


def _write_as_tei(body: RerankBody, inference: Inference) -> Response:
    assert body.texts is not None
    ranks = []
    for result in _best_first(body, inference.results):
        rank: dict[str, Any] = {"index": result.index, "score": result.score}
        if body.return_text or body.return_documents:
            rank["text"] = body.texts[result.index]
        ranks.append(rank)
    return json_response(ranks)


def _write_as_cohere(body: RerankBody, inference: Inference, request_id: str) -> Response:
    assert body.documents is not None
    ranks = []
    for result in _best_first(body, inference.results):
        rank: dict[str, Any] = {"index": result.index, "relevance_score": result.score}
        if body.return_text or body.return_documents:
            rank["document"] = _as_returned(body.documents[result.index], result.index)
        ranks.append(rank)
    return json_response(
        {"id": request_id, "results": ranks, "meta": {"tokens": {"input_tokens": inference.num_tokens}}}
    )


def _as_returned(document: str | Document, index: int) -> orjson.Fragment:
    if isinstance(document, str):
        document = {"text": document}
    try:
        return orjson.Fragment(orjson.dumps(document))
    except orjson.JSONEncodeError:  # it reads deeper than it writes
        cause = "is nested too deeply to be returned."
        raise RequestError("invalid_value", cause, "flatten it", param="documents", index=index) from None
