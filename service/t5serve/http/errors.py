"""Every failure leaves in one shape, OpenAI's."""

from collections.abc import Mapping

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from t5serve.errors import Code, RequestError

STATUS: dict[Code, int] = {
    "invalid_body": 400,
    "not_found": 404,
    "method_not_allowed": 405,
    "body_too_large": 413,
    "input_too_long": 422,
    "too_many_inputs": 422,
    "response_too_large": 422,
    "unsupported_output": 422,
    "invalid_value": 422,
    "inference_failed": 500,
    "internal_error": 500,
    "unavailable": 503,
}


def error_response(error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
    status = STATUS[error.code]
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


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

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return error_response(RequestError("internal_error", "The server failed. Its log has the cause."))
