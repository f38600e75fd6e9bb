"""Read a server's replies into results and errors."""

from dataclasses import fields
from typing import Any, TypeVar

import httpx
import numpy as np
import orjson
import safetensors

from t5serve.client.backend import Route
from t5serve.client.connection import ServerError
from t5serve.results import BiasResult, DecodeResult, EncodeResult, Tensor

Result = TypeVar("Result", EncodeResult, DecodeResult, BiasResult)

NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32}


def read_results(route: Route, content: bytes) -> list[Any]:
    """One for each input, in the inputs' order. That of a reranked text is its score."""
    if route == "rerank":
        ranking = sorted(orjson.loads(content), key=lambda item: item["index"])
        return [item["score"] for item in ranking]
    reply, tensors = _read_safetensors(content)
    results = reply["results"]
    for name, tensor in tensors.items():
        index, _, field = name.partition(".")
        results[int(index)][field] = tensor
    if route == "decode":
        return [_build(DecodeResult, values) for values in results]
    return [_build(EncodeResult, values) for values in results]


def read_bias(content: bytes) -> BiasResult:
    reply, tensors = _read_safetensors(content)
    return _build(BiasResult, reply | tensors)


def read_error(response: httpx.Response) -> ServerError:
    status = response.status_code
    try:
        error = response.json()["error"]
        return ServerError(error["message"], status, error["code"], error["param"], error.get("index"))
    except (ValueError, KeyError, TypeError):  # from a proxy, or another kind of server
        code = "body_too_large" if status == 413 else None
        return ServerError(f"{response.url} answered {status}: {response.text[:200]}", status, code)


def widen_bfloat16(bits: Tensor) -> Tensor:
    """numpy has no bfloat16, which is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _read_safetensors(content: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A binary reply's JSON part, and its tensors."""
    header_size = int.from_bytes(content[:8], "little")
    header = orjson.loads(content[8 : 8 + header_size])
    tensors = {}
    for name, entry in safetensors.deserialize(content):
        tensor: Tensor = np.frombuffer(entry["data"], NUMPY_TYPES[entry["dtype"]]).reshape(entry["shape"])
        if entry["dtype"] == "BF16":
            tensor = widen_bfloat16(tensor)
        tensors[name] = tensor
    return orjson.loads(header["__metadata__"]["response"]), tensors


def _build(kind: type[Result], values: dict[str, Any]) -> Result:
    """Skips the fields that a newer server adds."""
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
