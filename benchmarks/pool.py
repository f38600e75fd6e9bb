"""Bare keep-alive connections: a full HTTP client would take the cores that the server is measured on."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Pool:
    def __init__(self, port: int, accept: str = "*/*") -> None:
        self._port = port
        self._accept = accept
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self, target: str, body: bytes = b"") -> tuple[int, bytes]:
        async with self._request(target, body) as (status, length, reader):
            return status, await reader.readexactly(length)

    async def send_and_discard(self, target: str, body: bytes) -> int:
        """For a large reply, whose copying would hold up the requests that are being timed."""
        async with self._request(target, body) as (status, length, reader):
            while length:
                length -= len(await reader.readexactly(min(length, 2**18)))
            return status

    @asynccontextmanager
    async def _request(self, target: str, body: bytes) -> AsyncIterator[tuple[int, int, asyncio.StreamReader]]:
        """Gives the reply's status and length. To be cancelled is to hang up."""
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        head = f"{target} HTTP/1.1\r\nHost: bench\r\nAccept: {self._accept}\r\nContent-Length: {len(body)}\r\n\r\n"
        try:
            writer.writelines([head.encode(), body])
            reply_head = await reader.readuntil(b"\r\n\r\n")
            length = int(reply_head.partition(b"content-length:")[2].split()[0])
            yield int(reply_head.split()[1]), length, reader
        except asyncio.CancelledError:
            writer.transport.abort()
            raise
        self._idle.append((reader, writer))
