"""Wait for slow work without holding up the event loop, and no longer than the caller does."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from starlette.types import Receive

from t5serve.errors import RequestError

T = TypeVar("T")

# Work is measured in characters to tokenize. Parsing a byte of JSON, or writing a number, is this much quicker.
VALUES_PER_CHARACTER = 16
# Work below the first size takes a millisecond or two, and is done on the event loop. Each size starts a class that
# has one thread. So nothing waits behind work that is far larger, and however many large bodies come, only a few are
# tokenized at once, which takes hundreds of times their size in memory.
SIZE_CLASSES = (2**12, 2**15, 2**18, 2**21)
_threads = [ThreadPoolExecutor(1, "bodies") for _ in SIZE_CLASSES]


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

    async def tokenize(self, num_characters: int, work: Callable[[], T]) -> T:
        size_class = bisect_right(SIZE_CLASSES, num_characters)
        if size_class == 0:
            return work()
        return await self.wait(_threads[size_class - 1].submit(work))

    async def convert(self, num_values: int, work: Callable[[], T]) -> T:
        """For parsing and writing."""
        return await self.tokenize(num_values // VALUES_PER_CHARACTER, work)

    async def wait(self, future: Future[T]) -> T:
        result = asyncio.wrap_future(future)
        self._hang_up.add_done_callback(lambda _: result.cancel())
        try:
            return await result
        except asyncio.CancelledError:
            if not self.has_left:
                raise
            raise RequestError("caller_left", "The connection closed before the reply was ready.") from None
