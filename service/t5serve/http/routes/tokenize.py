"""/tokenize, in two forms: `text` gets our reply, and `inputs` that of text-embeddings-inference (TEI)."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import Field

from t5serve.engine.cost import FEWER_TEXTS
from t5serve.engine.engine import Engine
from t5serve.engine.fields import PROMPT_NAME, TEXT, Body, NonEmpty, String, examples
from t5serve.engine.requests import TokenizeRequest, as_list
from t5serve.errors import RequestError
from t5serve.http import openapi, schemas
from t5serve.http.admission import check_reply_size
from t5serve.http.context import RequestContext
from t5serve.http.parsing import parse_request
from t5serve.http.responses import json_response, present_fields
from t5serve_client.results import TokenizeResult

BYTES_PER_TOKEN = 80  # its name, id and offsets: as objects, and as text


class TokenizeBody(Body):
    """Give `text`, or `inputs` for TEI's reply."""

    model_config = examples({"text": "Hello world"}, {"inputs": ["Hello world"]})
    entry_depths: ClassVar = {"text": 0, "inputs": 0}

    text: String | NonEmpty[String] | None = Field(None, description=TEXT)
    inputs: String | NonEmpty[String] | None = Field(None, description="As `text`.")
    add_special_tokens: bool | None = Field(None, description="With `inputs`. Default: true.")
    prompt_name: String | None = Field(None, description=f"With `inputs`. {PROMPT_NAME} Default: no prompt.")


class TeiToken(schemas.Schema):
    id: int = Field(description="The token's id.")
    text: str = Field(description="Its part of the input, or a special token's name.")
    special: bool = Field(description="Whether the tokenizer added it to the input.")
    start: int | None = Field(description="In bytes of UTF-8, with any prompt. null for a special token.")
    stop: int | None = Field(description="Its end, likewise.")


def add_tokenize_route(app: FastAPI, engine: Engine) -> None:
    @app.post(
        "/tokenize",
        response_model=schemas.TokenizeReply | list[list[TeiToken]],
        responses=openapi.replies(400, 401, 413, 422, 429),
        openapi_extra=openapi.body(TokenizeBody),
    )
    async def tokenize(request: Request) -> Response:
        """How the model reads a text. No inference, and no limit in tokens."""
        context: RequestContext = request.state.context
        body = await parse_request(request, TokenizeBody, engine.limits)
        if (body.text is None) == (body.inputs is None):
            raise RequestError("invalid_value", 'Give either text or inputs, as in {"text": "Hello"}.', param="text")
        if body.inputs is not None:
            context.param_names = {"text": "inputs"}
            texts = TokenizeRequest.model_construct(text=body.inputs)
            prompt = engine.prompt_named(body.prompt_name or "")
            with_special = body.add_special_tokens is not False
            size = texts.tokenize_cost() + len(prompt) * len(as_list(texts.text))
            return await context.offload(size, _write_as_tei, engine, context, texts, prompt, with_special)
        if body.add_special_tokens is not None or body.prompt_name is not None:
            param = "prompt_name" if body.add_special_tokens is None else "add_special_tokens"
            raise RequestError("invalid_value", f"{param} goes with inputs, not with text.", param=param)
        texts = TokenizeRequest.model_construct(text=body.text or "")
        return await context.offload(texts.tokenize_cost(), _write, engine, context, texts)


def _tokenize_within_limits(
    engine: Engine, context: RequestContext, texts: TokenizeRequest, prompt: str = ""
) -> Iterator[TokenizeResult]:
    """Tokenize the texts, and admit each as it comes, since the reply's size is not known beforehand."""
    for result in engine.tokenize(texts, prompt):
        context.num_tokens += len(result.input_ids)
        context.num_unknown += result.unknown_tokens
        check_reply_size(context.num_tokens * BYTES_PER_TOKEN, engine.limits, [FEWER_TEXTS])
        context.memory.reserve(len(result.input_ids) * BYTES_PER_TOKEN)
        yield result


def _write(engine: Engine, context: RequestContext, texts: TokenizeRequest) -> Response:
    usage = {"tokens": 0}

    def results() -> Iterator[dict[str, Any]]:
        yield from map(present_fields, _tokenize_within_limits(engine, context, texts))
        usage["tokens"] = context.num_tokens  # it is written after the results

    return json_response({"model": engine.info.model, "results": results(), "usage": usage})


def _write_as_tei(
    engine: Engine, context: RequestContext, texts: TokenizeRequest, prompt: str, with_special: bool
) -> Response:
    results = zip(as_list(texts.text), _tokenize_within_limits(engine, context, texts, prompt), strict=True)
    return json_response(_tei_tokens(prompt + text, result, with_special) for text, result in results)


def _tei_tokens(text: str, result: TokenizeResult, with_special: bool) -> Iterator[dict[str, Any]]:
    assert result.offsets is not None
    byte_offsets = [0, *accumulate(len(character.encode()) for character in text)]
    for id_, name, (start, stop) in zip(result.input_ids, result.tokens, result.offsets, strict=True):
        if stop > 0:
            span = {"start": byte_offsets[start], "stop": byte_offsets[stop]}
            yield {"id": id_, "text": text[start:stop], "special": False, **span}
        elif with_special:
            yield {"id": id_, "text": name, "special": True, "start": None, "stop": None}
