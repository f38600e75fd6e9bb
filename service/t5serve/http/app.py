"""The routes. Each reads its request, calls the engine and writes the reply."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from t5serve.engine.engine import Encoding, Engine, Fields
from t5serve.engine.requests import BiasRequest, EncodeRequest, TokenizeRequest
from t5serve.errors import RequestError
from t5serve.http import openapi, schemas
from t5serve.http.errors import add_error_handlers
from t5serve.http.reading import parse_body, parse_query, read_body
from t5serve.http.writing import binary_reply, json_reply, num_values, wants_binary

T = TypeVar("T")

# Work on fewer bytes or values than this takes about as long as handing it to a thread.
SMALL = 2048


async def off_loop(size: int, work: Callable[[], T]) -> T:
    """Keep the event loop free for other callers."""
    return work() if size < SMALL else await asyncio.to_thread(work)


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(
        title="t5serve",
        version=version("t5serve"),
        summary="A T5 encoder's per-token encodings, attention weights and position bias.",
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    add_error_handlers(app)

    def wrap(results: list[Fields]) -> dict[str, Any]:
        usage = {"tokens": sum(len(result["input_ids"]) for result in results)}
        return {"model": engine.manifest.model, "results": results, "usage": usage}

    @app.post(
        "/encode",
        response_model=schemas.EncodeReply,
        responses=openapi.replies(400, 413, 422, 500, 503, binary=True),
        openapi_extra=openapi.body(EncodeRequest),
    )
    async def encode(request: Request) -> Response:
        """Per-token encodings or pooled embeddings, and on request the attention's internals."""
        body = await read_body(request, engine.limits.max_body_bytes)
        binary = wants_binary(request.headers.get("accept", ""))

        def accept() -> Encoding:
            parsed = parse_body(EncodeRequest, body, request.headers.get("content-type", ""))
            return engine.encode(parsed, binary=binary)

        encoding = await off_loop(len(body), accept)
        tensors = await asyncio.wrap_future(encoding.tensors)

        def write() -> Response:
            if not binary:
                return json_reply(wrap(encoding.result()))
            named = {f"{i}.{name}": tensor for i, of_text in enumerate(tensors) for name, tensor in of_text.items()}
            return binary_reply(wrap(encoding.readings), named)

        return await off_loop(num_values(tensors), write)

    @app.get(
        "/bias",
        response_model=schemas.BiasReply,
        responses=openapi.replies(422, binary=True),
        openapi_extra=openapi.query(BiasRequest),
    )
    def bias(request: Request) -> Response:
        """The buckets of relative positions, and the bias that each head has learned for them."""
        binary = wants_binary(request.headers.get("accept", ""))
        fields = engine.bias(parse_query(BiasRequest, request.query_params), binary=binary)
        if not binary:
            return json_reply(fields)
        tensors = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        return binary_reply({name: fields[name] for name in fields if name not in tensors}, tensors)

    @app.post(
        "/tokenize",
        response_model=schemas.TokenizeReply,
        responses=openapi.replies(400, 413, 422),
        openapi_extra=openapi.body(TokenizeRequest),
    )
    async def tokenize(request: Request) -> Response:
        """How the model reads a text. No inference, and no limit in tokens."""
        body = await read_body(request, engine.limits.max_body_bytes)

        def answer() -> Response:
            parsed = parse_body(TokenizeRequest, body, request.headers.get("content-type", ""))
            return json_reply(wrap(engine.tokenize(parsed)))

        return await off_loop(len(body), answer)

    @app.get("/info")
    async def info() -> schemas.Info:
        """The model, the device, the limits, and the error that the export measured."""
        manifest, arch = engine.manifest, engine.manifest.architecture
        return schemas.Info(
            **manifest.model_dump(include={"model", "revision", "precision", "verification"}),
            **arch.model_dump(include={"d_model", "num_layers", "num_heads", "d_kv", "vocab_size"}),
            architecture=arch.family,
            provider=engine.provider,
            limits=engine.limits.model_dump(exclude={"truncate"}),
            truncate=engine.limits.truncate,
            version=app.version,
        )

    @app.get("/health", responses=openapi.replies(503))
    async def health() -> schemas.Health:
        """200 as long as inference is alive, however busy it is."""
        if not engine.alive:
            raise RequestError("unavailable", "Inference has stopped. Restart the server.")
        return schemas.Health(status="ok")

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app
