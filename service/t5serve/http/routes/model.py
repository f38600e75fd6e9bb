"""The routes that ask the model. Each reads its request, calls the engine and writes the reply."""

from collections.abc import Callable
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response

from t5serve.engine.engine import Accepted, Engine
from t5serve.engine.inference import Fields
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, TokenizeRequest
from t5serve.http import openapi, schemas
from t5serve.http.reading import Model, parse_body, parse_query, read_body
from t5serve.http.waiting import off_loop, read_off_loop, while_connected
from t5serve.http.writing import binary_reply, json_reply, num_values, wants_binary

INFERENCE_ERRORS = (400, 401, 413, 422, 429, 500, 503)


async def infer(
    engine: Engine, request: Request, kind: type[Model], accept: Callable[[Model], Accepted]
) -> tuple[Model, Accepted]:
    """Read the body as a `kind`, have `accept` queue it, and wait until it has run."""
    engine.check_room()
    body = await read_body(request, engine.limits.max_body_bytes)
    content_type, trace = request.headers.get("content-type", ""), request.state.trace

    def read() -> tuple[Model, Accepted]:
        asked = parse_body(kind, body, content_type)
        return asked, accept(asked)

    asked, accepted = await read_off_loop(body, read)
    trace.num_tokens = accepted.num_tokens
    trace.lap("read", accepted.job.queued_at)
    await while_connected(request, accepted.job)
    trace.lap("queue", accepted.job.started_at)
    trace.lap("inference")
    engine.metrics.queue_wait.observe(trace.stages["queue"])
    return asked, accepted


def add_model_routes(app: FastAPI, engine: Engine) -> None:
    def wrap(results: list[Fields], num_tokens: int) -> dict[str, Any]:
        return {"model": engine.manifest.model, "results": results, "usage": {"tokens": num_tokens}}

    async def reply(done: Accepted, binary: bool) -> Response:
        results = done.result()
        num_tokens = done.num_tokens + sum(len(result.get("target_ids", ())) for result in results)

        def write() -> Response:
            if not binary:
                return json_reply(wrap(results, num_tokens))
            tensors = {
                f"{index}.{name}": result.pop(name)
                for index, result in enumerate(results)
                for name, value in list(result.items())
                if isinstance(value, np.ndarray) and value.dtype.kind != "i"
            }
            return binary_reply(wrap(results, num_tokens), tensors)

        return await off_loop(done.num_tokens if binary else num_values(results), write)

    @app.post(
        "/encode",
        response_model=schemas.EncodeReply,
        responses=openapi.replies(*INFERENCE_ERRORS, binary=True),
        openapi_extra=openapi.body(EncodeRequest),
    )
    async def encode(request: Request) -> Response:
        """Per-token encodings or pooled embeddings, and on request the attention's internals."""
        binary, reserve = wants_binary(request.headers.get("accept", "")), request.state.lease.take
        _, done = await infer(
            engine, request, EncodeRequest, lambda r: engine.encode(r, binary=binary, reserve=reserve)
        )
        return await reply(done, binary)

    @app.post(
        "/decode",
        response_model=schemas.DecodeReply,
        responses=openapi.replies(*INFERENCE_ERRORS, binary=True),
        openapi_extra=openapi.body(DecodeRequest),
    )
    async def decode(request: Request) -> Response:
        """Score a target or predict one, with the masked and the cross attention. Needs `--decoder`."""
        binary, reserve = wants_binary(request.headers.get("accept", "")), request.state.lease.take
        _, done = await infer(
            engine, request, DecodeRequest, lambda r: engine.decode(r, binary=binary, reserve=reserve)
        )
        return await reply(done, binary)

    @app.get(
        "/bias",
        response_model=schemas.BiasReply,
        responses=openapi.replies(401, 422, 429, binary=True),
        openapi_extra=openapi.query(BiasRequest),
    )
    def bias(request: Request) -> Response:
        """The buckets of relative positions, and the bias that each head has learned for them."""
        binary, query = wants_binary(request.headers.get("accept", "")), parse_query(BiasRequest, request.query_params)
        fields = engine.bias(query, binary=binary, reserve=request.state.lease.take)
        if not binary:
            return json_reply(fields)
        tensors = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        return binary_reply({name: fields[name] for name in fields if name not in tensors}, tensors)

    @app.post(
        "/tokenize",
        response_model=schemas.TokenizeReply,
        responses=openapi.replies(400, 401, 413, 422, 429),
        openapi_extra=openapi.body(TokenizeRequest),
    )
    async def tokenize(request: Request) -> Response:
        """How the model reads a text. No inference, and no limit in tokens."""
        body = await read_body(request, engine.limits.max_body_bytes)

        def answer() -> Response:
            parsed = parse_body(TokenizeRequest, body, request.headers.get("content-type", ""))
            results = engine.tokenize(parsed, request.state.lease.take)
            request.state.trace.num_tokens = sum(len(result["input_ids"]) for result in results)
            return json_reply(wrap(results, request.state.trace.num_tokens))

        return await read_off_loop(body, answer)
