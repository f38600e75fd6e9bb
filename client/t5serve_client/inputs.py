"""Turn a call's arguments into plain Python values: the options that all inputs share, and each input's own entries.

`Model` and `Client` both start here, so they accept and refuse the same values.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from t5serve_client.errors import brief
from t5serve_client.nested import nesting_depth

# One input's entries, such as {"text": "A cat.", "spans": [(0, 1)]}.
Entries = dict[str, Any]

TEXT_FIELDS = ("text", "texts", "target")
LIST_FIELDS = ("input_ids", "token_type_ids", "attention_mask", "spans")
MASK_FIELDS = ("head_mask", "decoder_head_mask", "cross_attn_head_mask")
CHARACTERS_PER_NUMBER = 5  # about, in JSON


class InvalidValue(Exception):
    """A value that no request can carry. `reason` is the rest of a sentence about it."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} {reason}")
        self.name = name
        self.reason = reason


def split_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Iterator[Entries], int | None]:
    """The shared options, each input's entries, and their count if it is known. Iterables are read lazily."""
    is_single = isinstance(arguments.get("text"), str) or _is_flat_list(arguments.get("input_ids"))
    shared: dict[str, Any] = {}
    columns: dict[str, Iterable[Any]] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name in TEXT_FIELDS:
            columns[name] = [value] if isinstance(value, str) else value
        elif name == "target_ids":
            columns[name] = [value] if _is_flat_list(value) else value
        elif name in LIST_FIELDS:
            columns[name] = [value] if is_single else value
        elif name in MASK_FIELDS and nesting_depth(value) == 3:  # [texts][layers][heads]
            columns[name] = value
        elif name == "edits" and isinstance(value, Iterable) and not isinstance(value, Mapping | str):
            shared[name] = list(value)
        else:
            shared[name] = value
    targets = columns.get("target", columns.get("target_ids"))
    sources = columns.get("text", columns.get("input_ids"))
    if targets is not None and not _has_one_item(targets) and _has_one_item(sources):
        # One source with several targets. The targets are the inputs, and each request has the source.
        for name in columns.keys() - {"target", "target_ids"}:
            column = columns.pop(name)
            _count_inputs({name: column})  # raises if it is not a column
            shared[name] = next(iter(column)) if name == "text" else column
    count = _count_inputs(columns)
    rows = zip(*columns.values(), strict=True)
    return shared, (dict(zip(columns, row, strict=True)) for row in rows), count


def _has_one_item(column: object) -> bool:
    return isinstance(column, Sized) and len(column) == 1


def _count_inputs(columns: Mapping[str, Iterable[Any]]) -> int | None:
    lengths = {}
    for name, column in columns.items():
        if isinstance(column, Mapping) or hasattr(type(column), "columns"):
            reason = f"is a {type(column).__name__}, whose keys would be read. Pass its values, or one column."
            raise InvalidValue(name, reason)
        if not isinstance(column, Iterable) and not hasattr(column, "__getitem__"):
            raise InvalidValue(name, f"is {brief(column)}, which holds no inputs.")
        if isinstance(column, Sized):
            lengths[name] = len(column)
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} of {name}" for name, length in lengths.items())
        raise ValueError(f"There must be one entry for each input, but there are {counts}.")
    return next(iter(lengths.values()), None)


def _is_flat_list(value: object) -> bool:
    """Whether it is one input's ids. An empty list is no inputs."""
    return isinstance(value, Sized) and nesting_depth(value) == 1 and len(value) > 0


def to_plain(name: str, value: Any) -> Any:
    """Convert a value to what JSON can hold. Arrays, tensors, tuples and ranges become lists."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            reason = "holds half of a surrogate pair, as when an emoji is cut in two. Remove it."
            raise InvalidValue(name, reason) from None
        return value
    if name in TEXT_FIELDS:
        raise InvalidValue(name, f"is {brief(value)}, not a string.")
    if name == "bias_override" and value == -math.inf:  # it hides a key, and JSON has no such number
        return -sys.float_info.max
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidValue(name, f"holds {value}, which is not a finite number.")
    if isinstance(value, bool) and name in ("attention_mask", *MASK_FIELDS):
        return int(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {str(key): to_plain(name, item) for key, item in value.items()}
    if not isinstance(value, Sequence) or isinstance(value, bytes | bytearray):
        raise InvalidValue(name, f"holds {brief(value)}, which is neither text nor numbers.")
    kinds = set(map(type, value))
    if kinds == {int} or (kinds == {float} and all(map(math.isfinite, value))):  # most of a large input, quickly
        return list(value)
    return [to_plain(name, item) for item in value]
