"""The embedding routes of text-embeddings-inference (TEI), and its fields of /info, for its clients."""

from typing import Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from t5serve.engine.engine import Engine
from t5serve.engine.fields import PROMPT_NAME, TRUNCATE, Body, Count, Ids, NonEmpty, Pooling, String, examples
from t5serve.engine.info import Info
from t5serve.engine.outputs.pooling import normalize
from t5serve.engine.requests import EncodeRequest
from t5serve.http import openapi
from t5serve.http.context import SIZE_CLASSES, RequestContext
from t5serve.http.inference import Inference, infer, respond_in_json
from t5serve.http.parsing import parse_request
from t5serve.http.routes.openai import check_dimensions
from t5serve.http.routes.rerank import Direction, add_rerank_route, unsupported
from t5serve.http.schemas import Matrix
from t5serve_client.results import EncodeResult, Tensor

PARAMS = {"text": "inputs", "input_ids": "inputs", "prompt": "prompt_name"}
DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}


class EmbedAllBody(Body):
    model_config = examples({"inputs": "Hello world"})
    entry_depths: ClassVar = {"inputs": 0}

    inputs: String | NonEmpty[String] | Ids = Field(
        description="One text or a list of texts. Or this model's token ids, or a list of such lists, used as given."
    )
    truncate: bool | None = Field(None, description=TRUNCATE)
    truncation_direction: Direction | None = Field(
        None, description="Only the checkpoint's is supported: `truncation_side` in /info."
    )
    prompt_name: String | None = Field(None, description=f"{PROMPT_NAME} Default: no prompt.")


class EmbedBody(EmbedAllBody):
    normalize: bool = Field(True, description="Scale each vector to unit length.")
    dimensions: Count | None = Field(None, description="Truncate each vector to this length, before it is normalized.")
    encoding_format: Literal["float"] | None = Field(None, description="Only `float` is supported.")


class ServerInfo(Info):
    """Our own fields, and then some of the same facts under the names that TEI's clients read."""

    model_id: str = Field(description="The same as `model`.")
    served_model_name: str = Field(description="The same as `model`.")
    model_dtype: str = Field(description="`precision`, spelt as in `float32`.")
    model_type: dict[Literal["embedding", "reranker"], dict[str, Any]] = Field(
        description="`reranker` if /rerank is served, else `embedding`."
    )
    max_input_length: int = Field(description="`max_pair_length` for a reranker, else `default_max_length`.")
    max_client_batch_size: int = Field(description="The limit `max_inputs`.")
    max_concurrent_requests: int = Field(description="The limit `max_queue_tokens`: requests are not counted.")
    auto_truncate: bool = Field(description="The same as `truncate`.")
    tokenization_workers: int = Field(description="The threads that tokenize large requests.")


def server_info(info: Info) -> ServerInfo:
    model_type: dict[Literal["embedding", "reranker"], dict[str, Any]] = {"embedding": {"pooling": info.pooling}}
    if info.reranker is not None:
        model_type = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    return ServerInfo(
        **vars(info),
        model_id=info.model,
        served_model_name=info.model,
        model_dtype=DTYPE_NAMES[info.precision],
        model_type=model_type,
        max_input_length=info.max_pair_length or info.default_max_length,
        max_client_batch_size=info.limits["max_inputs"],
        max_concurrent_requests=info.limits["max_queue_tokens"],
        auto_truncate=info.truncate,
        tokenization_workers=len(SIZE_CLASSES),
    )


def add_tei_routes(app: FastAPI, engine: Engine) -> None:
    @app.post("/embed", **openapi.inference(EmbedBody, Matrix))
    async def embed(request: Request) -> Response:
        """`[inputs][d]`: pooled vectors in TEI's format, made as `"pooling": "model"` makes them."""
        context: RequestContext = request.state.context
        context.param_names = PARAMS
        body = await parse_request(request, EmbedBody, engine.limits)
        check_dimensions(engine, body.dimensions)
        inference = await _encode(engine, context, body, pooling="model")
        vectors = (_vector(body, result) for result in inference.results)
        return await respond_in_json(context, vectors, inference.serialize_cost)

    @app.post("/embed_all", **openapi.inference(EmbedAllBody, list[Matrix]))
    async def embed_all(request: Request) -> Response:
        """`[inputs][n][d_model]`: each token's encoding, in TEI's format."""
        context: RequestContext = request.state.context
        context.param_names = PARAMS
        body = await parse_request(request, EmbedAllBody, engine.limits)
        inference = await _encode(engine, context, body, pooling=None)
        encodings = (result.encoding for result in inference.results)
        return await respond_in_json(context, encodings, inference.serialize_cost)

    # Hugging Face's client posts to the bare address, where TEI does what its model is for.
    if engine.info.reranker == "cross-encoder":
        add_rerank_route(app, engine, "/", name="root")
    else:
        app.post("/", name="root", **openapi.inference(EmbedBody, Matrix))(embed)


def _vector(body: EmbedBody, result: EncodeResult) -> Tensor:
    assert result.embedding is not None
    vector = result.embedding[: body.dimensions]
    return normalize(vector) if body.normalize else vector


async def _encode(engine: Engine, context: RequestContext, body: EmbedAllBody, pooling: Pooling | None) -> Inference:
    """Translate TEI's body into a request to /encode, and run it."""
    side = engine.info.truncation_side
    if body.truncation_direction is not None and body.truncation_direction.lower() != side:
        raise unsupported("truncation_direction", f"this model's texts are truncated on the {side}")
    context.offers_truncate_flag = body.truncate is None
    # To /encode, the name "" means no prompt, even if the checkpoint has a default one.
    fields: dict[str, Any] = {"truncate": body.truncate, "prompt_name": body.prompt_name or "", "pooling": pooling}
    is_text = isinstance(body.inputs, str) or isinstance(body.inputs[0], str)
    fields["text" if is_text else "input_ids"] = body.inputs
    return await infer(engine, context, EncodeRequest.model_construct(**fields))
