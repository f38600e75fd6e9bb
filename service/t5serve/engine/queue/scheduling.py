"""Choose the next batch. Pure functions of lengths: no threads, no tensors, no clock."""

from collections.abc import Sequence
from typing import NamedTuple

# Attention pads a batch to its longest text, so only similar lengths share one. Below this length the padding
# costs less than a second pass over the weights would.
SHORT_TEXT = 48


class Waiting(NamedTuple):
    """What is left of one request."""

    lengths: Sequence[int]  # ascending; texts are taken from the end
    num_tokens: int


class Choice(NamedTuple):
    counts: dict[int, int]  # by place in the line, how many of that request's longest texts to take
    overtaken: int  # to be passed to the next call


def choose_batch(line: Sequence[Waiting], max_tokens: int, overtaken: int = 0) -> Choice:
    """The requests take turns, a batch each, in the order of `line`.

    Requests that fit in one batch overtake a larger one at the head of the line, so that they wait only for
    the batch in progress. `overtaken` counts their tokens, and at a batch's worth the head has its turn:
    nobody starves.
    """
    small = [place for place, request in enumerate(line) if request.num_tokens <= max_tokens]
    if small and small[0] != 0 and overtaken < max_tokens:
        counts = _fill(line, small, max_tokens)
        taken = sum(sum(line[place].lengths[-count:]) for place, count in counts.items())
        return Choice(counts, overtaken + taken)
    return Choice(_fill(line, range(len(line)), max_tokens), 0)


def _fill(line: Sequence[Waiting], places: Sequence[int], max_tokens: int) -> dict[int, int]:
    """Start with the first request's longest text, however long, and add texts like it while they fit."""
    counts: dict[int, int] = {}
    size = 0
    shortest = longest = line[places[0]].lengths[-1]
    for place in places:
        for length in reversed(line[place].lengths):
            low, high = min(shortest, length), max(longest, length)
            if size and ((size + 1) * high > max_tokens or high > max(2 * low, SHORT_TEXT)):
                break
            shortest, longest, size = low, high, size + 1
            counts[place] = counts.get(place, 0) + 1
    return counts
