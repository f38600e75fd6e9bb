"""Write a reply as JSON or safetensors. Arrays go straight to bytes, and never become Python lists."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
from fastapi import Response
from numpy.typing import NDArray
from starlette.types import Receive, Scope, Send

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"

# orjson holds the GIL, so a large reply is written in pieces of this many values, a few milliseconds each.
PIECE_VALUES = 65536


def wants_binary(accept: str) -> bool:
    """Whether the Accept header names safetensors, and does not prefer JSON."""
    quality = {}
    for entry in accept.lower().replace(" ", "").split(","):
        kind, _, parameters = entry.partition(";")
        # A quality is 0 to 1 with up to three decimals, so padded ones compare as text.
        quality[kind] = (parameters.partition("q=")[2] or "1").replace(".", "").ljust(4, "0")
    return quality.get(SAFETENSORS, "0000") >= max(quality.get(JSON, "0001"), "0001")


class Reply(Response):
    """A body in pieces, sent one by one at the pace at which the client reads."""

    def __init__(self, pieces: list[bytes], media_type: str) -> None:
        headers = {"content-length": str(sum(map(len, pieces))), "vary": "Accept"}
        super().__init__(headers=headers, media_type=media_type)
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for number, piece in enumerate(self._pieces, start=1):
            await send({"type": "http.response.body", "body": piece, "more_body": number < len(self._pieces)})


def json_reply(content: dict[str, Any]) -> Reply:
    pieces, piece = [], bytearray()
    for part in _json_parts(content):
        piece += part
        if len(piece) >= PIECE_VALUES:
            pieces.append(bytes(piece))
            piece.clear()
    return Reply([*pieces, bytes(piece)], JSON)


def binary_reply(content: dict[str, Any], tensors: dict[str, NDArray[Any]]) -> Reply:
    """The tensors, with the rest of the reply as JSON in the file's metadata."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    metadata = {"response": b"".join(_json_parts(content)).decode()}
    return Reply([safetensors.numpy.save(contiguous, metadata)], SAFETENSORS)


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
