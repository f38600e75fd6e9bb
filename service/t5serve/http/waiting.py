"""Wait for slow work without holding up the event loop, and no longer than the caller does."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from starlette.types import Receive

from t5serve.errors import RequestError

T = TypeVar("T")

# Work on fewer characters or values than this takes about as long as handing it to a thread.
INLINE_SIZE = 4096
# Each thread takes work of up to 8 times the size that the one before it takes. So nothing waits behind work that
# is far larger, and however many large bodies come, only a few are tokenized at once, which can take a thousand
# times their size in memory.
SIZE_STEP = 8
_threads = [ThreadPoolExecutor(1, "bodies") for _ in range(5)]


class Caller:
    """Watches for a hang-up, which cancels what is being waited for. The body must have been read."""

    def __init__(self, receive: Receive) -> None:
        self._hang_up = asyncio.ensure_future(receive())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hang_up.cancel()

    @property
    def has_left(self) -> bool:
        return self._hang_up.done()

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is how many characters or values the work goes through."""
        if size < INLINE_SIZE:
            return work()
        size_class = min(int(math.log(size / INLINE_SIZE, SIZE_STEP)), len(_threads) - 1)
        return await self.wait(_threads[size_class].submit(work))

    async def wait(self, future: Future[T]) -> T:
        result = asyncio.wrap_future(future)
        self._hang_up.add_done_callback(lambda _: result.cancel())
        try:
            return await result
        except asyncio.CancelledError:
            if not self.has_left:
                raise
            raise RequestError("caller_left", "The connection closed before the reply was ready.") from None
