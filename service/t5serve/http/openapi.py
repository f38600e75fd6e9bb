"""Describe to OpenAPI the routes that read and write their own bytes, which FastAPI cannot see into."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from t5serve.http.middleware.auth import is_open
from t5serve.http.schemas import ErrorReply
from t5serve.http.writing import JSON, SAFETENSORS

MEANINGS = {
    400: "The body is not JSON, or not UTF-8.",
    401: "The server needs an API key, and it is missing or wrong.",
    413: "The body is over the limit.",
    422: "A bad value, a text or a reply over its limit, or an output that this model lacks.",
    429: "The server is full. Try again after `Retry-After` seconds.",
    500: "Inference failed, or gave a value that is not finite.",
    503: "Inference has stopped.",
}


def replies(*error_statuses: int, binary: bool = False) -> dict[int | str, dict[str, Any]]:
    described: dict[int | str, dict[str, Any]] = {
        status: {"model": ErrorReply, "description": MEANINGS[status]} for status in error_statuses
    }
    if binary:
        described[200] = {
            "description": f"JSON, or with `Accept: {SAFETENSORS}` a safetensors file of the tensors, "
            "whose metadata entry `response` holds the rest as JSON.",
            "content": {SAFETENSORS: {"schema": {"type": "string", "format": "binary"}}},
        }
    return described


def declare_key(app: FastAPI) -> None:
    """Call once all routes are in place."""
    schema = app.openapi()  # FastAPI keeps this object
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for operation in [] if is_open(path) else operations.values():
            operation["security"] = [{"key": []}]


def body(model: type[BaseModel], *, plain_text: bool = True) -> dict[str, Any]:
    schema = model.model_json_schema()
    content = {JSON: {"schema": schema, "example": schema["examples"][0]}}
    if plain_text:
        content["text/plain"] = {"schema": {"type": "string"}, "example": "Hello world"}
    return {"requestBody": {"required": True, "content": content}}


def query(model: type[BaseModel]) -> dict[str, Any]:
    parameters = []
    for name, schema in model.model_json_schema()["properties"].items():
        description = schema.pop("description")
        if "anyOf" in schema:  # a query has no null: an optional parameter is left out
            schema |= schema.pop("anyOf")[0]
            del schema["default"]
        parameters.append({"name": name, "in": "query", "description": description, "schema": schema})
    return {"parameters": parameters}
