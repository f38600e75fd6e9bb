"""Measure nested lists, such as a request's fields. The client and the engine share these."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any


def nesting_depth(value: Any) -> int:
    """How deeply lists or arrays are nested, judged by the first item of each. An iterator is not looked into."""
    depth = 0
    while isinstance(value, Sized) and isinstance(value, Iterable):
        if isinstance(value, str | Mapping) or getattr(value, "ndim", None) == 0:
            break
        depth += 1
        value = next(iter(value), None)
    return depth


def size_of(value: object, number_size: int = 1, max_depth: int = 3) -> int:
    """The characters in a JSON value's strings, plus `number_size` for each number.

    A list that starts with a number is taken to hold only numbers, so that millions of them are counted at once.
    """
    if isinstance(value, str):
        return len(value)
    if not isinstance(value, list | dict) or max_depth == 0:
        return number_size
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        return len(value) * number_size
    items = value.values() if isinstance(value, dict) else value
    size = 0
    for item in items:
        size += size_of(item, number_size, max_depth - 1)
    return size
