"""Every failure leaves in one shape, OpenAI's, worded for the route that gives it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from t5serve.errors import Code, RequestError
from t5serve.flags import flag_name

STATUS: dict[Code, int] = {
    "invalid_body": 400,
    "invalid_api_key": 401,
    "not_found": 404,
    "method_not_allowed": 405,
    "body_too_large": 413,
    "input_too_long": 422,
    "too_many_inputs": 422,
    "response_too_large": 422,
    "unsupported_output": 422,
    "invalid_value": 422,
    "overloaded": 429,
    "caller_left": 499,  # seen only in the log and the metrics
    "inference_failed": 500,
    "internal_error": 500,
    "unavailable": 503,
}
TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Wording:
    """What a route's caller can do about an error. A route leaves it in `request.state.wording`."""

    fields: Container[str] = ()  # that the route takes
    params: Mapping[str, str] = field(default_factory=dict)  # the route's names for the engine's fields
    offers_binary: bool = False  # and the caller has not asked for it


def error_response(
    error: RequestError, wording: Wording | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    wording = wording or Wording()
    message = error.explain(wording.fields, lambda setting: f"the server's {flag_name(setting)}")
    if error.code == "response_too_large" and wording.offers_binary:
        message += " The binary form is smaller: send Accept: application/x-safetensors."
    status = STATUS[error.code]
    details = {
        "message": message,
        "type": TYPES.get(status, "invalid_request_error"),
        "param": error.param and wording.params.get(error.param, error.param),
        "code": error.code,
        "index": error.index,
    }
    return Response(orjson.dumps({"error": details}), status, headers or HEADERS.get(status), "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(error, getattr(request.state, "wording", None))

    @app.exception_handler(404)
    async def not_found(request: Request, error: HTTPException) -> Response:
        return error_response(RequestError("not_found", "There is no such route. GET /docs lists them."))

    @app.exception_handler(405)
    async def wrong_method(request: Request, error: HTTPException) -> Response:
        assert error.headers is not None
        cause = f"This route does not take {request.method}."
        refusal = RequestError("method_not_allowed", cause, f"use {error.headers['Allow']}")
        return error_response(refusal, headers=error.headers)
