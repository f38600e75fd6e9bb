"""Cut the input into windows of about two seconds' work. A window is what is sorted by length, saved, or lost."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from t5serve.files.encoder import Encoder
from t5serve.files.records import Finished, Item, Record

WINDOW_SECONDS = 2
WINDOW_BYTES = 64 * 2**20  # of results
MOST_ITEMS = 8192
MOST_GROWTH = 8


@dataclass(frozen=True)
class WindowSize:
    """A window ends at whichever limit it reaches first. The first is small, since the model may be slow."""

    num_items: int = 8
    num_characters: int = 512

    def take(self, items: Iterator[Item]) -> list[Item]:
        window = []
        num_characters = 0
        for item in items:
            window.append(item)
            num_characters += _length(item)
            if len(window) >= self.num_items or num_characters > self.num_characters:
                break
        return window


def encode_and_resize(encoder: Encoder, window: list[Item]) -> tuple[Finished, WindowSize]:
    """Also returns the size that this window should have had."""
    start = time.perf_counter()
    finished = encoder.encode(window)
    seconds = time.perf_counter() - start
    num_bytes = sum(len(record.content) for record in finished.encoded())
    fullness = max(seconds / WINDOW_SECONDS, num_bytes / WINDOW_BYTES, 1 / MOST_GROWTH)
    num_items = min(round(len(window) / fullness), MOST_ITEMS)
    num_characters = round(sum(map(_length, window)) / fullness)
    return finished, WindowSize(num_items, num_characters)


def encode_in_windows(encoder: Encoder, items: Iterable[Item]) -> Iterator[Finished]:
    """Another thread reads the next window while this one runs."""
    unread = iter(items)
    size = WindowSize()
    with ThreadPoolExecutor(1, "reader") as reader:
        next_window = reader.submit(size.take, unread)
        while window := next_window.result():
            next_window = reader.submit(size.take, unread)
            finished, size = encode_and_resize(encoder, window)
            yield finished


def _length(item: Item) -> int:
    return len(item.text) if isinstance(item, Record) else 0
