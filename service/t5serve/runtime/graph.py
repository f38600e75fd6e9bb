"""The graphs' inputs: their names, and how a batch of texts fills them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.layout import Tiling, lay_out

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# For a lone text up to this long, laying it out would be a noticeable part of its time.
SHORT = 64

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
    lengths, num_keys = tuple(len(text.ids) for text in texts), tuple(text.num_keys for text in texts)
    defaults = _remembered_defaults if len(texts) == 1 and lengths[0] <= SHORT else _defaults
    inputs = defaults(arch.num_layers, arch.num_heads, tiling, lengths, num_keys) | {
        "input_ids": np.concatenate([text.ids for text in texts]),
        **{tap_input(name): rows for name, rows in taps.items()},
    }
    if arch.num_positions:
        inputs["positions"] = np.concatenate([_positions(arch, text.ids) for text in texts])
    if any(text.head_mask is not None for text in texts):
        ones = np.ones((arch.num_layers, arch.num_heads), np.float32)
        by_text = np.stack([ones if text.head_mask is None else text.head_mask for text in texts], axis=1)
        inputs["head_mask"] = by_text[..., None].repeat(lengths, axis=1)
    return inputs


def _defaults(
    num_layers: int, num_heads: int, tiling: Tiling, lengths: tuple[int, ...], num_keys: tuple[int, ...]
) -> dict[str, NDArray[Any]]:
    """The inputs that depend on sizes alone."""
    return {
        **lay_out(lengths, num_keys, tiling),
        "head_mask": np.ones((num_layers, sum(lengths), num_heads, 1), np.float32),
        **dict.fromkeys(map(tap_input, tap_names(num_layers)), np.empty(0, np.int64)),
    }


_remembered_defaults = lru_cache(maxsize=2 * SHORT)(_defaults)


def _positions(arch: Architecture, ids: Integers) -> Integers:
    if arch.pad_position is None:
        return np.arange(len(ids))
    counted = ids != arch.pad_position
    return np.asarray(arch.pad_position + counted.cumsum() * counted)
