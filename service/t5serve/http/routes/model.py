"""t5serve's own routes: /encode, /decode and /bias."""

from fastapi import FastAPI, Request, Response

from t5serve.engine.engine import Engine
from t5serve.engine.requests import BiasRequest, DecodeRequest, EncodeRequest
from t5serve.errors import RequestError
from t5serve.http import openapi, schemas
from t5serve.http.context import VALUES_PER_CHARACTER, RequestContext
from t5serve.http.headers import SAFETENSORS, wants_binary
from t5serve.http.inference import infer, respond_in_json
from t5serve.http.parsing import parse_query, parse_request, read_body
from t5serve.http.responses import binary_response, json_response, move_tensors, present_fields
from t5serve_client.results import Tensor


def add_model_routes(app: FastAPI, engine: Engine) -> None:
    @app.post("/encode", **openapi.inference(EncodeRequest, schemas.EncodeReply, binary=True))
    async def encode(request: Request) -> Response:
        """Per-token encodings or pooled embeddings, and on request the attention's internals."""
        return await _respond(engine, request, EncodeRequest)

    @app.post("/decode", **openapi.inference(DecodeRequest, schemas.DecodeReply, binary=True))
    async def decode(request: Request) -> Response:
        """Score a target or predict one, with the masked and the cross attention. Needs `--decoder`."""
        return await _respond(engine, request, DecodeRequest)

    @app.get(
        "/bias",
        response_model=schemas.BiasReply,
        responses=openapi.replies(401, 422, 429, binary=True),
        openapi_extra=openapi.query(BiasRequest),
    )
    async def bias(request: Request) -> Response:
        """The buckets of relative positions, and the bias that each head has learned for them."""
        context: RequestContext = request.state.context
        is_binary = wants_binary(request.headers.get("accept", ""))
        context.offers_binary = not is_binary
        query = parse_query(BiasRequest, request.query_params)
        await read_body(request, engine.limits.max_body_bytes)
        memory = engine.bias_memory(query)
        context.admission.admit(memory, 0, "safetensors" if is_binary else "json", context.memory)
        return await context.offload(memory.num_values // VALUES_PER_CHARACTER, _write_bias, engine, query, is_binary)


async def _respond(engine: Engine, request: Request, request_type: type[EncodeRequest | DecodeRequest]) -> Response:
    context: RequestContext = request.state.context
    body = await parse_request(request, request_type, engine.limits)
    is_binary = wants_binary(request.headers.get("accept", ""))
    context.offers_binary = not is_binary
    if body.dtype != "float32" and not is_binary:
        cause = f"dtype {body.dtype} needs the binary form."
        raise RequestError("invalid_value", cause, f"send Accept: {SAFETENSORS}", param="dtype")

    inference = await infer(engine, context, body, "safetensors" if is_binary else "json")

    listed = map(present_fields, inference.results)
    content = {"model": engine.info.model, "results": listed, "usage": {"tokens": inference.num_tokens}}
    if not is_binary:
        return await respond_in_json(context, content, inference.serialize_cost)
    tensors: dict[str, Tensor] = {}
    content["results"] = (move_tensors(fields, tensors, prefix=f"{index}.") for index, fields in enumerate(listed))
    return await context.offload(inference.serialize_cost, binary_response, content, tensors)


def _write_bias(engine: Engine, query: BiasRequest, is_binary: bool) -> Response:
    fields = present_fields(engine.bias(query))
    if not is_binary:
        return json_response(fields)
    tensors: dict[str, Tensor] = {}
    return binary_response(move_tensors(fields, tensors), tensors)
