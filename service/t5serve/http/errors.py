"""Every failure leaves in one shape, OpenAI's."""

from collections.abc import Mapping

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from t5serve.errors import Code, RequestError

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


def error_response(error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
    status = STATUS[error.code]
    kind = TYPES.get(status, "invalid_request_error")
    body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
    return Response(orjson.dumps(body), status, headers or HEADERS.get(status), media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(404)
    async def not_found(request: Request, error: HTTPException) -> Response:
        return error_response(RequestError("not_found", "There is no such route. GET /docs lists them."))

    @app.exception_handler(405)
    async def wrong_method(request: Request, error: HTTPException) -> Response:
        message = f"This route does not take {request.method}. Use {(error.headers or {})['Allow']}."
        return error_response(RequestError("method_not_allowed", message), error.headers)
