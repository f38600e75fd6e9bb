"""OpenAI's embeddings API, for the clients that people already have."""

import base64
import time
from typing import Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field, field_validator

from t5serve.engine.engine import Engine
from t5serve.engine.fields import PROMPT, PROMPT_NAME, TRUNCATE, Body, Count, NonEmpty, String, examples
from t5serve.engine.outputs.pooling import normalize
from t5serve.engine.requests import EncodeRequest
from t5serve.errors import RequestError
from t5serve.http import openapi
from t5serve.http.context import RequestContext
from t5serve.http.inference import infer, respond_in_json
from t5serve.http.parsing import parse_request
from t5serve.http.schemas import MODEL, Schema
from t5serve_client.errors import brief
from t5serve_client.results import EncodeResult, Tensor


class EmbeddingsRequest(Body):
    model_config = examples({"input": "Hello world"})
    entry_depths: ClassVar = {"input": 0}

    input: String | NonEmpty[String] = Field(description="One text or a list of texts. Token arrays are refused.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    user: str | None = Field(None, description="Ignored.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="Default: `float`.")
    dimensions: Count | None = Field(None, description="Truncate each vector to this length, then normalize it.")
    truncate: bool | None = Field(None, description=TRUNCATE)
    prompt: String | None = Field(None, description=PROMPT)
    prompt_name: String | None = Field(None, description=PROMPT_NAME)

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_arrays(cls, value: Any) -> Any:
        match value:
            case [int(), *_] | [[int(), *_], *_]:
                raise RequestError(
                    "invalid_value",
                    "input holds token ids. Clients make those with tiktoken, and this model would read them as "
                    "nonsense. Send text: in LangChain, set check_embedding_ctx_length=False.",
                    param="input",
                )
        return value


class Embedding(Schema):
    object: Literal["embedding"] = Field(description="What kind of item this is.")
    index: int = Field(description="The input's index in the request.")
    embedding: list[float] | str = Field(description="With `base64`, little-endian float32.")
    truncated: bool = Field(False, description="Present only if the text was truncated.")
    unknown_tokens: int = Field(0, description="Present only if the text has `<unk>` tokens.")


class EmbeddingsUsage(Schema):
    prompt_tokens: int = Field(description="The tokens of all inputs.")
    total_tokens: int = Field(description="The same.")


class EmbeddingsReply(Schema):
    object: Literal["list"] = Field(description="What kind of reply this is.")
    data: list[Embedding] = Field(description="One for each input, in order.")
    model: str = MODEL
    usage: EmbeddingsUsage = Field(description="What the request took.")


class ModelEntry(Schema):
    id: str = MODEL
    object: Literal["model"] = Field("model", description="What kind of item this is.")
    created: int = Field(description="When the server started, in Unix time.")
    owned_by: str = Field("t5serve", description="Always `t5serve`.")


class ModelList(Schema):
    object: Literal["list"] = Field("list", description="What kind of reply this is.")
    data: list[ModelEntry] = Field(description="The server's one model.")


def check_dimensions(engine: Engine, dimensions: int | None) -> None:
    width = engine.info.embedding_size
    if dimensions is not None and dimensions > width:
        cause = f"dimensions is {brief(dimensions)}, but this model's vectors have {width}."
        raise RequestError("invalid_value", cause, "lower it", param="dimensions")


def _item(body: EmbeddingsRequest, index: int, result: EncodeResult) -> dict[str, Any]:
    assert result.embedding is not None
    vector: Tensor = result.embedding
    if body.dimensions is not None:
        vector = normalize(vector[: body.dimensions])
    item: dict[str, Any] = {"object": "embedding", "index": index, "embedding": vector}
    if body.encoding_format == "base64":
        item["embedding"] = base64.b64encode(vector.tobytes()).decode()
    if result.truncated:
        item["truncated"] = True
    if result.unknown_tokens:
        item["unknown_tokens"] = result.unknown_tokens
    return item


def add_openai_routes(app: FastAPI, engine: Engine) -> None:
    entry = ModelEntry(id=engine.info.model, created=int(time.time()))

    # text-embeddings-inference also answers without the /v1.
    @app.post("/embeddings", name="embeddings_unversioned", **openapi.inference(EmbeddingsRequest, EmbeddingsReply))
    @app.post("/v1/embeddings", **openapi.inference(EmbeddingsRequest, EmbeddingsReply))
    async def embeddings(request: Request) -> Response:
        """Pooled vectors in OpenAI's format, made as `"pooling": "model"` makes them."""
        context: RequestContext = request.state.context
        context.param_names = {"text": "input"}
        body = await parse_request(request, EmbeddingsRequest, engine.limits)
        context.offers_truncate_flag = body.truncate is None
        check_dimensions(engine, body.dimensions)
        translated = EncodeRequest.model_construct(
            text=body.input, pooling="model", truncate=body.truncate, prompt=body.prompt, prompt_name=body.prompt_name
        )

        inference = await infer(engine, context, translated, "base64" if body.encoding_format == "base64" else "json")

        data = (_item(body, index, result) for index, result in enumerate(inference.results))
        usage = {"prompt_tokens": inference.num_tokens, "total_tokens": inference.num_tokens}
        content = {"object": "list", "data": data, "model": engine.info.model, "usage": usage}
        return await respond_in_json(context, content, inference.serialize_cost)

    @app.get("/v1/models", responses=openapi.replies(401))
    async def models() -> ModelList:
        """The one model that this server has."""
        return ModelList(data=[entry])

    @app.get("/v1/models/{id:path}", responses=openapi.replies(401, 404, 422))
    async def model(id: str) -> ModelEntry:
        """The same model, by its name."""
        if id != entry.id:
            raise RequestError("not_found", f"This server's one model is {brief(entry.id)}.", param="id")
        return entry
