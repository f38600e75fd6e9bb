"""Choose the next batch. Pure functions of sizes: no threads, no tensors, no clock.

There are two lanes. Small requests have the express lane to themselves, so they never wait for a large batch to
end. All others take turns in the bulk lane, which runs several batches at once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from t5serve.engine.queue.job import Turn
from t5serve.runtime.device import Tuning

Lane = Literal["express", "bulk"]

# Below this length, padding a text costs less than another pass over the weights would.
SHORT_TEXT = 48


class Waiting(Protocol):
    next_work: float

    def upcoming(self) -> Iterator[Turn]: ...


Request = TypeVar("Request", bound=Waiting)


@dataclass(frozen=True)
class Choice(Generic[Request]):
    lane: Lane
    counts: dict[Request, int]  # how many of each request's upcoming turns to take


def lane_of(work: float, tuning: Tuning) -> Lane:
    return "express" if work <= tuning.max_express_tokens else "bulk"


def choose_batch(line: Sequence[Request], running: Mapping[Lane, int], tuning: Tuning) -> Choice[Request] | None:
    """None if nothing can start now. The caller moves the requests that it serves to the back of the line."""
    if running["express"] == 0 and (counts := _express_batch(line, tuning)):
        return Choice("express", counts)
    if running["bulk"] < tuning.num_bulk_batches and (counts := _bulk_batch(line, tuning)):
        return Choice("bulk", counts)
    return None


def _express_batch(line: Sequence[Request], tuning: Tuning) -> dict[Request, int]:
    """The first in line, so that nobody starves, and then the smallest, so that a query passes a crowd of paragraphs.

    A query waits for the batch that is running, and then for its own. So each is half the size of a bulk batch.
    """
    small = [request for request in line if lane_of(request.next_work, tuning) == "express"]
    ready = [request for request in small if any(request.upcoming())]  # the others have no turn to take now
    smallest_first = sorted(ready[1:], key=lambda request: request.next_work)
    return _fill(_Batch(tuning.max_batch_tokens / 2, tuning.pads), ready[:1] + smallest_first)


def _bulk_batch(line: Sequence[Request], tuning: Tuning) -> dict[Request, int]:
    large = [request for request in line if lane_of(request.next_work, tuning) == "bulk"]
    return _fill(_Batch(tuning.max_batch_tokens, tuning.pads), large)


def _fill(batch: "_Batch", line: Sequence[Request]) -> dict[Request, int]:
    """Start with the first turn in the line, however large, and add the others that fit."""
    counts: dict[Request, int] = {}
    for request in line:
        for turn in request.upcoming():
            if not batch.has_room_for(turn):
                break
            batch.add(turn)
            counts[request] = counts.get(request, 0) + 1
    return counts


class _Batch:
    def __init__(self, max_tokens: float, is_padded: bool) -> None:
        self._max_tokens = max_tokens
        self._is_padded = is_padded
        self._turns: list[Turn] = []
        self._work = 0.0
        self._shortest = float("inf")
        self._longest = 0

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._work += turn.work
        self._shortest = min(self._shortest, turn.num_tokens)
        self._longest = max(self._longest, turn.num_tokens)

    def has_room_for(self, turn: Turn) -> bool:
        if not self._turns:
            return True
        if turn.group != self._turns[0].group or self._work + turn.work > self._max_tokens:
            return False
        return not self._is_padded or self._pads_little_with(turn)

    def _pads_little_with(self, turn: Turn) -> bool:
        shortest = min(self._shortest, turn.num_tokens)
        longest = max(self._longest, turn.num_tokens)
        padded_tokens = (len(self._turns) + 1) * longest
        return padded_tokens <= self._max_tokens and longest <= max(2 * shortest, SHORT_TEXT)
