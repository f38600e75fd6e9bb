"""The graphs' inputs: their names, and how a batch of texts fills them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from t5serve.runtime.layout import Tiling, lay_out
from t5serve.runtime.manifest import Architecture

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# What the decoder returns of each layer, and what of that it is handed in the next call.
DECODER_INTERNALS = ("queries", "keys", "values", "cross_queries", "cross_keys", "cross_values")
CACHED = ("keys", "values", "cross_keys", "cross_values")


class Text(NamedTuple):
    ids: Integers
    num_keys: int  # only the first so many tokens can be attended to
    head_mask: Floats | None = None  # [layers, heads]


def tap_names(num_layers: int) -> list[str]:
    """The internal tensors that the graph can return. `hidden_states.i` is the input of layer i."""
    kinds = ("queries", "keys", "values", "hidden_states")
    return [f"{kind}.{layer}" for layer in range(num_layers) for kind in kinds]


def tap_input(name: str) -> str:
    return f"{name}.rows"


def past_input(name: str) -> str:
    return f"{name}.past"


def make_inputs(
    arch: Architecture, tiling: Tiling, texts: Sequence[Text], taps: Mapping[str, Integers]
) -> dict[str, NDArray[Any]]:
    """`taps` lists, by tap name, the packed rows that are wanted."""
    lengths = [len(text.ids) for text in texts]
    by_text = np.ones((arch.num_layers, len(texts), arch.num_heads, 1), np.float32)
    for index, text in enumerate(texts):
        if text.head_mask is not None:
            by_text[:, index, :, 0] = text.head_mask
    return {
        "input_ids": np.concatenate([text.ids for text in texts]),
        "head_mask": by_text.repeat(lengths, axis=1),
        **lay_out(lengths, [text.num_keys for text in texts], tiling),
        **({"positions": np.concatenate([_positions(arch, text.ids) for text in texts])} if arch.num_positions else {}),
        **_no_taps(arch.num_layers),
        **{tap_input(name): rows for name, rows in taps.items()},
    }


def _positions(arch: Architecture, ids: Integers) -> Integers:
    if arch.pad_position is None:
        return np.arange(len(ids))
    counted = ids != arch.pad_position
    return np.asarray(arch.pad_position + counted.cumsum() * counted)


@cache
def _no_taps(num_layers: int) -> dict[str, Integers]:
    return {tap_input(name): np.empty(0, np.int64) for name in tap_names(num_layers)}
