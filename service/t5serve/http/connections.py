"""uvicorn, with two rules added: a caller that stalls is dropped, and one that has connected is answered."""

import asyncio
import logging
import select
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_SECONDS = 30
# While the server stops, a connection with no request on it gets this long for one that is on its way.
SHUTDOWN_GRACE_SECONDS = 1
TICK_SECONDS = 0.5
# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75
# The kernel takes no more than this ahead of the caller, so a slow reader's progress shows in our own buffer.
UNSENT_BYTES = 2**17


class WatchedConnection(H11Protocol):
    """A connection that drops a caller who stalls. It is built on h11, though httptools is faster.

    httptools would save about 4% of a short query's time. But it loses the body of a request that offers an upgrade to
    HTTP/2, and sets no limit on a header's size.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._stalled_seconds = 0.0
        self._unsent_bytes = 0
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._has_request():  # a header must arrive whole in the time, however it trickles
            self._stalled_seconds = 0

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled_seconds = 0

    def shutdown(self) -> None:
        """Close after the next reply. uvicorn would close a connection whose request it has not read yet."""
        self.retire(within=0)

    def _unsupported_upgrade_warning(self) -> None:
        """Log nothing: HTTP lets a server ignore an offer to upgrade."""

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _tick(self) -> None:
        """Drop a stalled caller. This counts ticks, not time, since a blocked event loop hears nobody."""
        unsent_bytes = self.transport.get_write_buffer_size()
        timeout = self._timeout(unsent_bytes)
        if timeout is None or unsent_bytes != self._unsent_bytes:
            self._stalled_seconds = 0
        elif self._stalled_seconds >= timeout:
            self.transport.abort()
            return
        self._stalled_seconds += TICK_SECONDS
        self._unsent_bytes = unsent_bytes
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)

    def _timeout(self, unsent_bytes: int) -> float | None:
        """How long the caller may do nothing. None while the server is not waiting for the caller."""
        if unsent_bytes:
            return STALL_SECONDS
        if self._has_request():
            is_body_due = self.cycle.more_body and not self.flow.read_paused
            return STALL_SECONDS if is_body_due else None
        if self.server_state.lame_duck:
            return SHUTDOWN_GRACE_SECONDS
        is_kept_alive = self.timeout_keep_alive_task is not None  # uvicorn's own timer runs
        return None if is_kept_alive else STALL_SECONDS


class DrainingServer(uvicorn.Server):
    def __init__(self, app: FastAPI, is_alive: Callable[[], bool]) -> None:
        """The server stops, as it does on a signal, once `is_alive` says no."""
        config = uvicorn.Config(
            app,
            http=WatchedConnection,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=False,
        )
        config.load()
        super().__init__(config)
        self._is_alive = is_alive

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self._is_alive()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Accept the connections that are waiting, which closing the port would reset, and then shut down."""
        logging.getLogger("t5serve").info("Stopping")
        self.server_state.lame_duck = True  # from here on, each new connection closes after one reply
        for _ in range(self.config.backlog):  # callers that keep coming must not keep the port open for ever
            await asyncio.sleep(0.001)
            waiting, _, _ = select.select(sockets or [], [], [], 0)
            if not waiting:
                break
        await super().shutdown(sockets)
