"""Sort a call's arguments into the options that all inputs share, and what each input has of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import orjson

from t5serve.errors import brief

# One input's entries, such as {"text": "A cat.", "spans": [(0, 1)]}.
Entries = dict[str, Any]

TEXT_FIELDS = ("text", "texts", "target")
LIST_FIELDS = ("input_ids", "token_type_ids", "spans")
MASK_FIELDS = ("head_mask", "decoder_head_mask", "cross_attn_head_mask")


class Unsendable(Exception):
    """A value that no request can carry. The message is the rest of a sentence about it."""


def separate(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Iterator[Entries], int | None]:
    """The shared options, each input's entries, and their count if it is known. Iterables are read lazily."""
    is_single = isinstance(arguments.get("text"), str) or _depth(arguments.get("input_ids")) == 1
    shared: dict[str, Any] = {}
    columns: dict[str, Iterable[Any]] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name in TEXT_FIELDS:
            columns[name] = [value] if isinstance(value, str) else value
        elif name in LIST_FIELDS:
            columns[name] = [value] if is_single else value
        elif name in MASK_FIELDS and _depth(value) == 3:  # [texts][layers][heads]
            columns[name] = value
        else:
            shared[name] = value
    rows = zip(*columns.values(), strict=True)
    inputs = (dict(zip(columns, row, strict=True)) for row in rows)
    return shared, inputs, _count_inputs(columns)


def entry_to_json(name: str, value: object) -> bytes:
    if name in TEXT_FIELDS and not isinstance(value, str):
        raise Unsendable(f"is {brief(value)}, not a string.")
    return to_json(value)


def to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=_to_lists)
    except orjson.JSONEncodeError as error:
        if isinstance(value, str):
            raise Unsendable("holds half of a surrogate pair, as when an emoji is cut in two. Remove it.") from None
        raise Unsendable(f"is {brief(value)}, which is neither text nor numbers.") from error


def _to_lists(value: object) -> object:
    """Arrays, tensors and ranges."""
    return np.asarray(value).tolist()


def _depth(value: Any) -> int:
    """How deeply lists are nested, judged by the first item of each. An empty list counts as a number does."""
    try:
        first = value[0]
    except (TypeError, LookupError):
        return 0
    if isinstance(first, str):
        return 1
    return 1 + _depth(first)


def _count_inputs(columns: Mapping[str, Iterable[Any]]) -> int | None:
    lengths = {name: len(column) for name, column in columns.items() if isinstance(column, Sized)}
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} of {name}" for name, length in lengths.items())
        raise ValueError(f"There must be one entry for each input, but there are {counts}.")
    return next(iter(lengths.values()), None)
