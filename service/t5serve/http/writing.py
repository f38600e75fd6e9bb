"""Write a reply as JSON or safetensors. Arrays go straight to bytes, and never become Python lists."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from numpy.typing import NDArray
from starlette.types import Receive, Scope, Send

from t5serve.http.middleware.budget import STALL_SECONDS

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"

# orjson holds the GIL, so a large reply is written in pieces of this many values, a few milliseconds each.
PIECE_VALUES = 65536
CHUNK_BYTES = 2**18
TYPE_NAMES = {"float32": "F32", "float16": "F16", "uint16": "BF16", "int32": "I32"}  # numpy has no bfloat16


def wants_binary(accept: str) -> bool:
    """Whether the Accept header names safetensors, and does not prefer JSON."""
    quality = {}
    for entry in accept.lower().replace(" ", "").split(","):
        kind, _, parameters = entry.partition(";")
        # A quality is 0 to 1 with up to three decimals, so padded ones compare as text.
        quality[kind] = (parameters.partition("q=")[2] or "1").replace(".", "").ljust(4, "0")
    return quality.get(SAFETENSORS, "0000") >= max(quality.get(JSON, "0001"), "0001")


class Reply(Response):
    """A body in pieces, sent at the pace at which the client reads: the socket's buffer holds no second copy."""

    def __init__(self, pieces: list[memoryview], media_type: str) -> None:
        headers = {"content-length": str(sum(map(len, pieces))), "vary": "Accept"}
        super().__init__(headers=headers, media_type=media_type)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(TimeoutError):  # the server closes a connection whose reply is unfinished
            chunk: list[memoryview] = []
            size = 0
            for piece in self._pieces:
                for start in range(0, len(piece), CHUNK_BYTES):
                    if size >= CHUNK_BYTES:
                        await _send_chunk(send, chunk, more=True)
                        chunk, size = [], 0
                    chunk.append(piece[start : start + CHUNK_BYTES])
                    size += len(chunk[-1])
            await _send_chunk(send, chunk, more=False)


async def _send_chunk(send: Send, chunk: list[memoryview], *, more: bool) -> None:
    async with asyncio.timeout(STALL_SECONDS):
        await send({"type": "http.response.body", "body": b"".join(chunk), "more_body": more})


def json_reply(content: dict[str, Any]) -> Reply:
    return Reply([memoryview(part) for part in _json_parts(content)], JSON)


def binary_reply(content: dict[str, Any], tensors: dict[str, NDArray[Any]]) -> Reply:
    """A safetensors file, with the rest of the reply as JSON in its metadata.

    The arrays are sent from where they lie. The library's writer would copy them twice, holding the GIL.
    """
    header: dict[str, Any] = {"__metadata__": {"response": b"".join(_json_parts(content)).decode()}}
    pieces, end = [], 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": TYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
        pieces.append(tensor.ravel().view(np.uint8).data)
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)  # aligns the data
    return Reply([memoryview(len(text).to_bytes(8, "little") + text), *pieces], SAFETENSORS)


def num_values(value: object) -> int:
    """The size of all arrays in a reply, or in a part of one."""
    if isinstance(value, np.ndarray):
        return value.size
    if isinstance(value, dict):
        return sum(map(num_values, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return sum(map(num_values, value))
    return 0


def _json_parts(value: Any) -> Iterator[bytes]:
    if num_values(value) <= PIECE_VALUES:
        yield _dump(value)
    elif isinstance(value, dict):
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + _dump(name) + b":"
            yield from _json_parts(item)
        yield b"}"
    else:
        step = max(1, PIECE_VALUES * len(value) // num_values(value)) if isinstance(value, np.ndarray) else 1
        for index in range(0, len(value), step):
            yield b"," if index else b"["
            yield from _json_parts(value[index]) if step == 1 else [_dump(value[index : index + step])[1:-1]]
        yield b"]"


def _dump(value: object) -> bytes:
    # orjson hands an array to `default` if it is not contiguous.
    return orjson.dumps(value, default=np.ascontiguousarray, option=orjson.OPT_SERIALIZE_NUMPY)
