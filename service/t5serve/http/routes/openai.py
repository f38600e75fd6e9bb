"""OpenAI's embeddings API, for the clients that people already have."""

import base64
import time
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict, Field, field_validator

from t5serve.engine.engine import Accepted, Engine
from t5serve.engine.inference import Fields
from t5serve.engine.outputs.pooling import normalize
from t5serve.engine.requests import PROMPT, PROMPT_NAME, TRUNCATE, Body, Count, EncodeRequest, NonEmpty
from t5serve.errors import RequestError, brief
from t5serve.http import openapi, schemas
from t5serve.http.routes.model import INFERENCE_ERRORS, infer
from t5serve.http.waiting import off_loop
from t5serve.http.writing import json_reply, num_values


class EmbeddingsRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello world"}]})

    input: str | NonEmpty[str] = Field(description="One text or a list of texts. Token arrays are refused.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    user: str | None = Field(None, description="Ignored.")
    encoding_format: Literal["float", "base64"] | None = Field(None, description="Default: `float`.")
    dimensions: Count | None = Field(None, description="Cut each vector to this length, then normalize it.")
    truncate: bool | None = Field(None, description=TRUNCATE)
    prompt: str | None = Field(None, description=PROMPT)
    prompt_name: str | None = Field(None, description=PROMPT_NAME)

    @field_validator("input", mode="before")
    @classmethod
    def _refuse_token_arrays(cls, value: Any) -> Any:
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first[0] if isinstance(first, list) and first else first, int):
            raise RequestError(
                "invalid_value",
                "input holds token ids. Clients make those with tiktoken, and this model would read them as nonsense. "
                "Send text: in LangChain, set check_embedding_ctx_length=False. POST /encode takes this model's ids.",
                "input",
            )
        return value


def _item(index: int, result: Fields, request: EmbeddingsRequest) -> Fields:
    vector = normalize(result["embedding"][: request.dimensions]) if request.dimensions else result["embedding"]
    embedding = base64.b64encode(vector.tobytes()).decode() if request.encoding_format == "base64" else vector
    warnings = {name: result[name] for name in ("truncated", "unknown_tokens") if result[name]}
    return {"object": "embedding", "index": index, "embedding": embedding, **warnings}


def add_openai_routes(app: FastAPI, engine: Engine) -> None:
    model, width, created = engine.manifest.model, engine.model.pooler.width("model"), int(time.time())

    @app.post(
        "/v1/embeddings",
        response_model=schemas.EmbeddingsReply,
        responses=openapi.replies(*INFERENCE_ERRORS),
        openapi_extra=openapi.body(EmbeddingsRequest, plain_text=False),
    )
    async def embeddings(request: Request) -> Response:
        """Pooled vectors in OpenAI's format, made as `"pooling": "model"` makes them."""

        def accept(asked: EmbeddingsRequest) -> Accepted:
            if asked.dimensions and asked.dimensions > width:
                message = f"dimensions is {brief(asked.dimensions)}, but this model's vectors have {width}. Lower it."
                raise RequestError("invalid_value", message, "dimensions")
            options = asked.model_dump(include={"truncate", "prompt", "prompt_name"})
            try:
                encode = EncodeRequest(text=asked.input, pooling="model", **options)
                return engine.encode(encode, binary=asked.encoding_format == "base64", reserve=request.state.lease.take)
            except RequestError as error:
                error.param = "input" if error.param == "text" else error.param
                raise

        asked, done = await infer(engine, request, EmbeddingsRequest, accept)
        results = done.result()

        def write() -> Response:
            data = [_item(index, result, asked) for index, result in enumerate(results)]
            usage = {"prompt_tokens": done.num_tokens, "total_tokens": done.num_tokens}
            return json_reply({"object": "list", "data": data, "model": model, "usage": usage})

        return await off_loop(num_values(results), write)

    @app.get("/v1/models", responses=openapi.replies(401))
    async def models() -> schemas.Models:
        """The one model that this server has."""
        return schemas.Models(data=[schemas.ModelEntry(id=model, created=created)])
