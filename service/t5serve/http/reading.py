"""Read a request's body or query into one of the engine's request models, or say what is wrong with it."""

import asyncio
import difflib
import re
from typing import Any, TypeVar

import orjson
from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from t5serve.errors import RequestError, brief
from t5serve.http.middleware.budget import STALL_SECONDS

Model = TypeVar("Model", bound=BaseModel)

REPEATED_PARAMETERS = ("layers", "heads")
MAX_CONTAINERS = 250_000
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Stops at the limit, whether or not the client declared a length."""
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS) as stall:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), max_bytes)
                request.state.lease.take(len(chunk))
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except (ClientDisconnect, TimeoutError):
        raise RequestError("invalid_body", "The connection closed or stalled before the body ended.") from None
    return bytes(body)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise RequestError(
            "body_too_large",
            f"The body is over the limit of {max_bytes} bytes. "
            "Send it in several requests, or raise the server's --max-body-bytes.",
        )


def parse_body(model: type[Model], body: bytes, content_type: str) -> Model:
    """`text/plain` is one text. All else is JSON, since `curl -d` labels its JSON a form."""
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"The body is not UTF-8 (at byte {error.start}). Save or send it as UTF-8."
        raise RequestError("invalid_body", message) from None
    if content_type.partition(";")[0].strip().lower() == "text/plain" and "text" in model.model_fields:
        return _validate(model, {"text": text})
    _check_containers(text)
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RequestError(
            "invalid_body",
            f'The body is not JSON: {error}. Send {{"text": "..."}}, or bare text as Content-Type: text/plain.',
        ) from None
    if not isinstance(fields, dict):
        message = f'The body is {brief(fields)}, but must be a JSON object, such as {{"text": "..."}}.'
        raise RequestError("invalid_value", message)
    return _validate(model, fields)


def _check_containers(text: str) -> None:
    """Millions of tiny lists fit in a body, and parsing them would take a gigabyte and stall every other request."""

    def count(json: str) -> int:
        return json.count("[") + json.count("{")

    if count(text) > MAX_CONTAINERS and (found := count(JSON_STRING.sub("", text))) > MAX_CONTAINERS:
        message = f"The body holds {found} lists and objects, and the limit is {MAX_CONTAINERS}. Send several requests."
        raise RequestError("invalid_value", message)


def parse_query(model: type[Model], query: QueryParams) -> Model:
    fields: dict[str, Any] = {}
    for name in query:
        values = query.getlist(name)
        if name in REPEATED_PARAMETERS:
            fields[name] = ",".join(values).split(",")  # heads=0,1 as well as heads=0&heads=1
        else:
            fields[name] = values[0] if len(values) == 1 else values
    return _validate(model, fields)


def _validate(model: type[Model], fields: dict[str, Any]) -> Model:
    known = list(model.model_fields)
    if (unknown := next((name for name in fields if name not in known), None)) is not None:
        close = difflib.get_close_matches(unknown[:64].lower(), known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else f"The fields are: {', '.join(known)}."
        raise RequestError("invalid_value", f"Unknown field {brief(unknown)}. {remedy}", unknown[:64])
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> RequestError:
    """A union reports an error for each of its members. The member that read furthest is the one meant."""
    details = error.errors(include_url=False)
    field = str(details[0]["loc"][0])
    if details[0]["type"] == "missing":
        return RequestError("invalid_value", f"{field} is required.", field)
    paths = [([step for step in d["loc"] if isinstance(step, int)], d) for d in details if d["loc"][0] == field]
    furthest = max(path for path, _ in paths)
    meant = [detail for path, detail in paths if path == furthest]
    meant = [detail for detail in meant if not detail["type"].endswith("_type")] or meant
    rules = dict.fromkeys(d["msg"].partition(" should ")[2].replace(" after validation", "") for d in meant)
    place = field + "".join(f"[{index}]" for index in furthest)
    rule = f"it should {' or '.join(rules)}" if all(rules) else meant[0]["msg"]
    return RequestError("invalid_value", f"{place} is {brief(meant[0]['input'])}, but {rule}.", field)
