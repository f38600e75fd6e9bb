"""Wait for slow work without holding up the event loop, and no longer than the caller does."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from t5serve.errors import RequestError

T = TypeVar("T")

# Work on fewer bytes or values than this takes about as long as handing it to a thread.
SMALL = 4096
# Tokenizing can take a thousand times a text's size in memory, so large bodies are read one at a time.
LARGE = 2**18
_large_bodies = ThreadPoolExecutor(1, "large-bodies")


async def off_loop(size: int, work: Callable[[], T]) -> T:
    return work() if size < SMALL else await asyncio.to_thread(work)


async def read_off_loop(body: bytes, read: Callable[[], T]) -> T:
    if len(body) < LARGE:
        return await off_loop(len(body), read)
    return await asyncio.wrap_future(_large_bodies.submit(read))


async def while_connected(request: Request, future: Future[T]) -> T:
    """Cancels the future if the caller hangs up. The body must have been read."""
    result = asyncio.wrap_future(future)
    hang_up = asyncio.ensure_future(request.receive())
    hang_up.add_done_callback(lambda _: result.cancel())
    try:
        return await result
    except asyncio.CancelledError:
        if not hang_up.done():
            raise
        raise RequestError("caller_left", "The connection closed before the reply was ready.") from None
    finally:
        hang_up.cancel()
