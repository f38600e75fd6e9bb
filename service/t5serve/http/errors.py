"""Turn every error into a response in OpenAI's format, with a message that suits its route."""

from collections.abc import Mapping
from dataclasses import asdict

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from t5serve.engine.text.reader import ADD_TRUNCATE
from t5serve.errors import Code, RequestError
from t5serve.http.context import RequestContext
from t5serve_client.errors import OptionValue, Remedy, ServerError

STATUS: dict[Code, int] = {
    "invalid_body": 400,
    "invalid_api_key": 401,
    "foreign_site": 403,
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


def error_response(request: Request, error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
    context: RequestContext = request.state.context
    context.error_code = error.code

    def spell_field(name: str, value: OptionValue) -> str | None:
        if name not in context.field_names:
            return None
        return name if value is None else f'"{name}": {orjson.dumps(value).decode()}'

    if context.offers_truncate_flag and ADD_TRUNCATE in error.remedies:
        error.remedies = [*error.remedies, Remedy("turn on {}", setting="truncate")]
    message = error.subject + error.explain(spell_field, ServerError.spell_setting)
    if error.code == "response_too_large" and context.offers_binary:
        message += " The binary form is smaller: send Accept: application/x-safetensors."
    status = STATUS[error.code]
    details: dict[str, object] = {
        "message": message,
        "type": TYPES.get(status, "invalid_request_error"),
        "param": error.param and context.param_names.get(error.param, error.param),
        "code": error.code,
        "index": error.index,
    }
    if "x-error-parts" in request.headers:  # the Python client words the error itself
        details |= {"cause": error.cause, "remedies": list(map(asdict, error.remedies)), "edit": error.edit}
    return Response(orjson.dumps({"error": details}), status, headers or HEADERS.get(status), "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def request_error(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @app.exception_handler(404)
    async def not_found(request: Request, error: HTTPException) -> Response:
        return error_response(request, RequestError("not_found", "There is no such route. GET /docs lists them."))

    @app.exception_handler(405)
    async def wrong_method(request: Request, error: HTTPException) -> Response:
        assert error.headers is not None
        cause = f"This route does not take {request.method}."
        not_allowed = RequestError("method_not_allowed", cause, f"use {error.headers['Allow']}")
        return error_response(request, not_allowed, error.headers)
