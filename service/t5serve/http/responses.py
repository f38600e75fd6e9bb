"""Write a reply as JSON or safetensors. Tensors go straight to bytes, and never become Python lists."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from t5serve.http.headers import JSON, SAFETENSORS
from t5serve_client import safetensors_codec
from t5serve_client.results import Tensor

Piece = bytes | memoryview

# orjson holds the GIL, so a large tensor is written in pieces of this many values, a few milliseconds each.
PIECE_VALUES = 65536
CHUNK_BYTES = 2**18


class PacedResponse(Response):
    """A body in pieces, sent at the pace at which the caller reads: the socket's buffer holds no second copy."""

    def __init__(self, pieces: Sequence[Piece], media_type: str) -> None:
        self._size = sum(map(len, pieces))
        self._pieces = [piece for piece in pieces if piece]
        super().__init__(headers={"content-length": str(self._size), "vary": "Accept"}, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        if self._size <= CHUNK_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(self._pieces)})
        # A caller that has had the last byte may hang up, and has still been answered.
        *earlier, last = self._pieces
        disconnected = scope["state"]["context"].disconnected()
        for chunk in _in_chunks([*earlier, last[:-1]]):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0)  # a fast reader never makes `send` wait, and others need their turn
            if disconnected.done():
                return
        await send({"type": "http.response.body", "body": bytes(last[-1:])})


def _in_chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Regroup the bytes into chunks of even size. This also frees the spare room in orjson's, which can be tenfold."""
    chunk = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), CHUNK_BYTES):
            chunk += piece[start : start + CHUNK_BYTES]
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def present_fields(result: object) -> dict[str, Any]:
    """A result's fields, without those that were not asked for."""
    return {name: value for name, value in vars(result).items() if value is not None}


def move_tensors(fields: dict[str, Any], tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Any]:
    """Put the tensors among the fields into `tensors`, and return the rest."""
    rest = {}
    for name, value in fields.items():
        if isinstance(value, np.ndarray):
            tensors[prefix + name] = value
        else:
            rest[name] = value
    return rest


def small_json_response(content: object) -> Response:
    return PacedResponse([_dump(content)], JSON)


def json_response(content: object) -> Response:
    """Serialize the content in pieces. An iterator in it becomes a list, item by item."""
    return PacedResponse(list(_in_chunks(_json_pieces(content))), JSON)


def binary_response(content: Mapping[str, Any], tensors: dict[str, Tensor]) -> Response:
    """A safetensors file, with `content` as JSON in its metadata. Writing the content may add to `tensors`."""
    metadata = list(_in_chunks(_metadata_pieces(content)))
    return PacedResponse(safetensors_codec.pack(tensors, metadata), SAFETENSORS)


def _metadata_pieces(content: Mapping[str, Any]) -> Iterator[bytes]:
    yield b'{"response":"'
    for piece in _json_pieces(content):
        yield _dump(piece.decode())[1:-1]  # escaped, as a part of that string
    yield b'"}'


def _json_pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield from _list_pieces(map(_json_pieces, value))
    elif not _needs_pieces(value):
        yield _dump(value)
    elif isinstance(value, dict):
        for index, (name, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + _dump(name) + b":"
            yield from _json_pieces(item)
        yield b"}"
    elif isinstance(value, np.ndarray):
        yield from _list_pieces(_tensor_items(value))


def _needs_pieces(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_needs_pieces, value.values()))
    if isinstance(value, np.ndarray):
        return value.size > PIECE_VALUES
    return isinstance(value, Iterator)


def _tensor_items(tensor: Tensor) -> Iterator[Iterable[bytes]]:
    """A tensor's items along the first axis, several at a time if they are small."""
    items_per_piece = PIECE_VALUES * len(tensor) // tensor.size
    if items_per_piece <= 1:
        yield from map(_json_pieces, tensor)
        return
    for start in range(0, len(tensor), items_per_piece):
        without_brackets = _dump(tensor[start : start + items_per_piece])[1:-1]
        yield [without_brackets]


def _list_pieces(items: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    yield b"["
    for index, pieces in enumerate(items):
        if index:
            yield b","
        yield from pieces
    yield b"]"


def _dump(value: object) -> bytes:
    return orjson.dumps(value, default=_as_known_type, option=orjson.OPT_SERIALIZE_NUMPY)


def _as_known_type(value: Any) -> object:
    """Convert what orjson cannot write: an iterator, or an array that is not contiguous."""
    return list(value) if isinstance(value, Iterator) else np.ascontiguousarray(value)
