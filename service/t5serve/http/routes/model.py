"""t5serve's own routes: /encode, /decode, /bias and /tokenize."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from t5serve.engine.cost import Allowance
from t5serve.engine.engine import Engine, Pending
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest, TokenizeRequest
from t5serve.errors import RequestError
from t5serve.http import openapi, schemas
from t5serve.http.answering import Call, answer
from t5serve.http.errors import Wording
from t5serve.http.headers import SAFETENSORS, wants_binary
from t5serve.http.reading import parse_body, parse_query, read_body
from t5serve.http.waiting import Caller
from t5serve.http.writing import AS_JSON, AS_SAFETENSORS, binary_reply, json_reply, move_tensors, present_fields
from t5serve.results import Tensor


def add_model_routes(app: FastAPI, engine: Engine) -> None:
    def write_json(pending: Pending[Any]) -> Response:
        results = map(present_fields, pending.results())
        return json_reply({"model": engine.info.model, "results": results, "usage": {"tokens": pending.num_tokens}})

    def write_binary(pending: Pending[Any]) -> Response:
        tensors: dict[str, Tensor] = {}

        def results() -> Iterator[dict[str, Any]]:
            for index, result in enumerate(pending.results()):
                yield move_tensors(present_fields(result), tensors, prefix=f"{index}.")

        content = {"model": engine.info.model, "results": results(), "usage": {"tokens": pending.num_tokens}}
        return binary_reply(content, tensors)

    def in_accepted_form(
        request: Request, submit: Callable[[Any, Allowance], Pending[Any]], body: EncodeRequest | DecodeRequest
    ) -> Call[Any, Any]:
        if wants_binary(request.headers.get("accept", "")):
            return Call(body, submit, write_binary, AS_SAFETENSORS)
        if body.dtype != "float32":
            cause = f"dtype {body.dtype} needs the binary form."
            raise RequestError("invalid_value", cause, f"send Accept: {SAFETENSORS}", param="dtype")
        return Call(body, submit, write_json, AS_JSON, offers_binary=True)

    @app.post("/encode", **openapi.inference(EncodeRequest, schemas.EncodeReply, binary=True))
    async def encode(request: Request) -> Response:
        """Per-token encodings or pooled embeddings, and on request the attention's internals."""
        return await answer(engine, request, EncodeRequest, partial(in_accepted_form, request, engine.encode))

    @app.post("/decode", **openapi.inference(DecodeRequest, schemas.DecodeReply, binary=True))
    async def decode(request: Request) -> Response:
        """Score a target or predict one, with the masked and the cross attention. Needs `--decoder`."""
        return await answer(engine, request, DecodeRequest, partial(in_accepted_form, request, engine.decode))

    @app.get(
        "/bias",
        response_model=schemas.BiasReply,
        responses=openapi.replies(401, 422, 429, binary=True),
        openapi_extra=openapi.query(BiasRequest),
    )
    async def bias(request: Request) -> Response:
        """The buckets of relative positions, and the bias that each head has learned for them."""
        is_binary = wants_binary(request.headers.get("accept", ""))
        request.state.wording = Wording(offers_binary=not is_binary)
        query = parse_query(BiasRequest, request.query_params)
        allowance = Allowance(engine.limits, AS_SAFETENSORS if is_binary else AS_JSON, request.state.exchange.lease)

        def write() -> Response:
            fields = present_fields(engine.bias(query, allowance))
            if not is_binary:
                return json_reply(fields)
            tensors: dict[str, Tensor] = {}
            return binary_reply(move_tensors(fields, tensors), tensors)

        await read_body(request, engine.limits.max_body_bytes)
        with Caller(request.receive) as caller:
            return await caller.convert(query.size(engine.info.num_layers, engine.info.num_heads), write)

    @app.post(
        "/tokenize",
        response_model=schemas.TokenizeReply,
        responses=openapi.replies(400, 401, 413, 422, 429),
        openapi_extra=openapi.body(TokenizeRequest),
    )
    async def tokenize(request: Request) -> Response:
        """How the model reads a text. No inference, and no limit in tokens."""
        exchange = request.state.exchange
        body = await read_body(request, engine.limits.max_body_bytes)
        usage = {"tokens": 0}

        def results(asked: TokenizeRequest) -> Iterator[dict[str, Any]]:
            for result in engine.tokenize(asked, Allowance(engine.limits, AS_JSON, exchange.lease)):
                usage["tokens"] += len(result.input_ids)
                yield present_fields(result)
            exchange.num_tokens = usage["tokens"]

        with Caller(request.receive) as caller:
            asked = await caller.convert(len(body.content), partial(parse_body, TokenizeRequest, body))
            # `usage` is written after the results, which count it up.
            content = {"model": engine.info.model, "results": results(asked), "usage": usage}
            return await caller.tokenize(asked.reading_size(), partial(json_reply, content))
