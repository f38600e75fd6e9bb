"""Read a server's replies into results and errors."""

import json
from dataclasses import fields
from typing import Any, TypeVar

import httpx

from t5serve_client import safetensors_codec
from t5serve_client.backend import Route
from t5serve_client.errors import Remedy, ServerError
from t5serve_client.results import BiasResult, DecodeResult, EncodeResult, Tensor, TokenizeResult
from t5serve_client.urls import redact

Result = TypeVar("Result", TokenizeResult, EncodeResult, DecodeResult, BiasResult)


def read_results(route: Route, body: memoryview) -> list[Any]:
    """A result for each input, in the inputs' order. A reranked text's is its score."""
    if route == "rerank":
        ranking = sorted(json.loads(bytes(body)), key=lambda item: item["index"])
        return [item["score"] for item in ranking]
    if route == "tokenize":
        reply = json.loads(bytes(body))
        return [_build(TokenizeResult, values) for values in reply["results"]]
    reply, tensors = _read_safetensors(body)
    results = reply["results"]
    for name, tensor in tensors.items():
        index, _, field = name.partition(".")
        results[int(index)][field] = tensor
    if route == "decode":
        return [_build(DecodeResult, values) for values in results]
    return [_build(EncodeResult, values) for values in results]


def read_bias(body: memoryview) -> BiasResult:
    reply, tensors = _read_safetensors(body)
    return _build(BiasResult, reply | tensors)


def read_error(response: httpx.Response, body: memoryview) -> ServerError:
    status = response.status_code
    url = redact(response.url)
    try:
        parts = json.loads(bytes(body))["error"]
        if parts["code"] == "not_found":  # every t5serve has the routes that are asked for
            cause = f"There is nothing at {url}. Give the server's address with no /v1 or route after it."
            return ServerError(cause, status, "not_found", "url")
        remedies = [Remedy(**remedy) for remedy in parts["remedies"]]
        error = ServerError(parts["cause"], status, parts["code"], parts["param"], parts["index"], remedies)
        error.edit = parts.get("edit")
        return error
    except (ValueError, KeyError, TypeError):  # from a proxy, or another kind of server
        code = "body_too_large" if status == 413 else None
        start = bytes(body[:300]).decode(errors="replace")
        return ServerError(f"{url} answered {status}: {start}", status, code)


def _read_safetensors(body: memoryview) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A binary reply's JSON part, and its tensors."""
    views, metadata = safetensors_codec.unpack(body)
    tensors = {name: view.copy() for name, view in views.items()}  # a view would keep the whole reply alive
    return json.loads(metadata["response"]), tensors


def _build(kind: type[Result], values: dict[str, Any]) -> Result:
    """Make a result, without the fields that a newer server may add."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
