"""Checking a request's indices against the model's layers and heads, or a text's tokens."""

from collections.abc import Sequence

from t5serve.errors import RequestError
from t5serve_client.errors import brief


def select(indices: list[int] | None, count: int, param: str) -> list[int]:
    """Resolve a request's indices into `count` things. None selects them all."""
    if indices is None:
        return list(range(count))
    for index in indices:
        if not -count <= index < count:
            cause = f"{param} has the index {brief(index)}, but this model has {count}."
            raise RequestError("invalid_value", cause, f"use {-count} to {count - 1}", param=param)
    return [index % count for index in indices]


def check_positions(positions: Sequence[int], length: int, param: str, index: int) -> None:
    """Check token indices against the length of the input with this index."""
    for position in (min(positions), max(positions)):
        if not -length <= position < length:
            cause = f"has {length} tokens, and {param} has {brief(position)}."
            raise RequestError("invalid_value", cause, f"use {-length} to {length - 1}", param=param, index=index)
