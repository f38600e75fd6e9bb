"""Describe to OpenAPI the routes that read and write their own bytes, which FastAPI cannot see into."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from t5serve.http.headers import JSON, PLAIN_TEXT, SAFETENSORS
from t5serve.http.middleware.auth import is_open
from t5serve.http.schemas import ErrorReply

MEANINGS = {
    400: "The body cannot be read as it is labelled.",
    401: "The server needs an API key, and it is missing or wrong.",
    404: "There is no such model.",
    413: "The body is over the limit.",
    422: "A bad value, a text or a reply over its limit, or an output that this model lacks.",
    429: "The server is full. Try again after `Retry-After` seconds.",
    500: "Inference failed, or gave a value that is not finite.",
    503: "Inference has stopped.",
}


def inference(request: type[BaseModel], reply: Any, *, binary: bool = False) -> dict[str, Any]:
    """The options of a route that runs the model."""
    responses = replies(400, 401, 413, 422, 429, 500, 503, binary=binary)
    return {"response_model": reply, "responses": responses, "openapi_extra": body(request)}


def replies(*error_statuses: int, binary: bool = False) -> dict[int | str, dict[str, Any]]:
    described: dict[int | str, dict[str, Any]] = {}
    for status in error_statuses:
        described[status] = {"model": ErrorReply, "description": MEANINGS[status]}
    if binary:
        described[200] = {
            "description": f"JSON, or with `Accept: {SAFETENSORS}` a safetensors file of the tensors, "
            "whose metadata entry `response` holds the rest as JSON.",
            "content": {SAFETENSORS: {"schema": {"type": "string", "format": "binary"}}},
        }
    return described


def declare_key(app: FastAPI) -> None:
    """Add the API key to the schema. Call this once all routes are in place."""
    schema = app.openapi()  # FastAPI keeps this object
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            if not is_open(method.upper(), path):
                operation["security"] = [{"key": []}]


def body(request_type: type[BaseModel]) -> dict[str, Any]:
    schema = request_type.model_json_schema()
    schema = _inline(schema, schema.pop("$defs", {}))
    named_examples = {", ".join(example): {"value": example} for example in schema["examples"]}
    content: dict[str, Any] = {JSON: {"schema": schema, "examples": named_examples}}
    if "text" in request_type.model_fields:
        content[PLAIN_TEXT] = {"schema": {"type": "string"}, "example": "Hello world"}
    return {"requestBody": {"required": True, "content": content}}


def _inline(schema: Any, definitions: dict[str, Any]) -> Any:
    """Replace each `$ref` by its definition, which is not at the top of the OpenAPI document."""
    if isinstance(schema, list):
        return [_inline(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inline(definitions[schema["$ref"].removeprefix("#/$defs/")], definitions)
    return {name: _inline(value, definitions) for name, value in schema.items()}


def query(request_type: type[BaseModel]) -> dict[str, Any]:
    parameters = []
    for name, schema in request_type.model_json_schema()["properties"].items():
        description = schema.pop("description")
        if "anyOf" in schema:  # a query has no null: an optional parameter is left out
            schema |= schema.pop("anyOf")[0]
            del schema["default"]
        parameters.append({"name": name, "in": "query", "description": description, "schema": schema})
    return {"parameters": parameters}
