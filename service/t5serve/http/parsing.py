"""Parse a request's body or query into a request model, or say what is wrong with it."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any, TypeVar

import orjson
from fastapi import Request
from pydantic import BaseModel
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from t5serve.engine.limits import Limits
from t5serve.engine.validation import validate
from t5serve.errors import RequestError, raise_limit
from t5serve.http.context import VALUES_PER_CHARACTER, RequestContext
from t5serve.http.headers import PLAIN_TEXT, MediaType, parse_media_type
from t5serve_client.errors import brief

Parsed = TypeVar("Parsed", bound=BaseModel)

REPEATED_PARAMETERS = ("layers", "heads")
WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")
MAX_CONTAINERS = 250_000
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# Python decodes these too, but they are not character sets.
NOT_CHARSETS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined")
# A body is held with what is parsed from it: strings of up to 4 bytes a character, and an object for each number.
HELD_BYTES_PER_BYTE = 5
HELD_BYTES_PER_COMMA = 40


async def parse_request(request: Request, request_type: type[Parsed], limits: Limits) -> Parsed:
    context: RequestContext = request.state.context
    context.field_names = request_type.model_fields
    body = await read_body(request, limits.max_body_bytes)
    media_type = parse_media_type(request.headers.get("content-type", ""))
    return await context.offload(len(body) // VALUES_PER_CHARACTER, _parse_body, request_type, body, media_type)


async def read_body(request: Request, max_bytes: int) -> bytearray:
    """Read the body, and stop at the limit, whether or not the caller declared a length."""
    coding = request.headers.get("content-encoding", "")
    if coding.lower() not in ("", "identity"):
        cause = f"Content-Encoding {brief(coding)} is not supported."
        raise RequestError("invalid_body", cause, "send the body uncompressed, without that header")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise _too_large(max_bytes)
    memory = request.state.context.memory
    body = bytearray()
    try:
        async for chunk in request.stream():
            if len(body) + len(chunk) > max_bytes:
                raise _too_large(max_bytes)
            memory.reserve(HELD_BYTES_PER_BYTE * len(chunk) + HELD_BYTES_PER_COMMA * chunk.count(b","))
            body += chunk
    except ClientDisconnect:
        raise RequestError("caller_left", "The connection closed before the body ended.") from None
    return body


def _too_large(max_bytes: int) -> RequestError:
    cause = f"The body is over the limit of {max_bytes} bytes."
    return RequestError("body_too_large", cause, "send it in several requests", raise_limit("max_body_bytes"))


def _parse_body(request_type: type[Parsed], body: bytearray, media_type: MediaType) -> Parsed:
    """Parse `text/plain` as one text, on a route that has `text`, and all else as JSON: `curl -d` labels it a form."""
    if media_type.name.startswith("multipart/"):
        raise RequestError("invalid_body", "A multipart body is not supported.", *_ways_to_send(request_type))
    text = _decode(body, media_type.charset[:40])
    if media_type.name == PLAIN_TEXT and "text" in request_type.model_fields:
        _refuse_mislabelled_json(request_type, text)
        return validate(request_type, {"text": text})
    return validate(request_type, _parse_json(request_type, text))


def parse_query(request_type: type[Parsed], query: QueryParams) -> Parsed:
    fields: dict[str, Any] = {}
    for name in query:
        texts = query.getlist(name)
        if name in REPEATED_PARAMETERS:
            texts = ",".join(texts).split(",")  # heads=0,1 as well as heads=0&heads=1
        values = [int(text) if WHOLE_NUMBER.fullmatch(text) else text for text in texts]
        fields[name] = values if name in REPEATED_PARAMETERS or len(values) > 1 else values[0]
    return validate(request_type, fields)


def _decode(body: bytearray, charset: str) -> str:
    try:
        if codecs.lookup(charset).name in NOT_CHARSETS:
            raise LookupError
        return body.decode(charset).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        cause = f"The body is not {charset.upper()} (at byte {error.start})."
        raise RequestError("invalid_body", cause, "send it as UTF-8", "name its charset in Content-Type") from None
    except (LookupError, ValueError):
        cause = f"Content-Type names the charset {brief(charset)}, which is not supported."
        raise RequestError("invalid_body", cause, "send the body as UTF-8") from None


def _refuse_mislabelled_json(request_type: type[BaseModel], text: str) -> None:
    """Refuse a JSON request that is labelled text/plain, as by a browser's `fetch`: it would be encoded as a text."""
    if not text.lstrip().startswith("{"):
        return
    try:
        fields = _parse_json(request_type, text)
    except RequestError:
        return
    if fields.keys() & request_type.model_fields.keys() & {"text", "input_ids"}:
        raise RequestError(
            "invalid_body",
            "The body is a JSON request, but it is labelled text/plain, which means one text to encode.",
            "send the header Content-Type: application/json",
        )


def _parse_json(request_type: type[BaseModel], text: str) -> dict[str, Any]:
    if len(text) > MAX_CONTAINERS:
        _check_containers(text)
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "surrogate" in error.msg:  # json lets half of a pair through, and validation then names its text
            with suppress(ValueError, RecursionError):
                validate(request_type, _as_object(request_type, json.loads(text)))
        raise RequestError("invalid_body", f"The body is not JSON: {error}.", *_ways_to_send(request_type)) from None
    return _as_object(request_type, fields)


def _as_object(request_type: type[BaseModel], value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RequestError(
            "invalid_value", f"The body is {brief(value)}, not a JSON object.", *_ways_to_send(request_type)
        )
    return value


def _ways_to_send(request_type: type[BaseModel]) -> list[str]:
    extra: Any = request_type.model_config["json_schema_extra"]
    ways = [f"send JSON such as {json.dumps(extra['examples'][0])}"]
    if "text" in request_type.model_fields:
        ways.append("bare text as Content-Type: text/plain")
    return ways


def _check_containers(text: str) -> None:
    """Refuse a body of millions of tiny lists, which would take a gigabyte to parse and stall other requests."""

    def count_brackets(source: str) -> int:
        return source.count("[") + source.count("{")

    num_containers = count_brackets(text)
    if num_containers <= MAX_CONTAINERS:
        return
    for string in JSON_STRING.finditer(text):  # one by one: a single `sub` would hold the GIL to its end
        num_containers -= count_brackets(string[0])
    if num_containers > MAX_CONTAINERS:
        cause = f"The body holds {num_containers} lists and objects, and the limit is {MAX_CONTAINERS}."
        raise RequestError("invalid_value", cause, "send several requests")
