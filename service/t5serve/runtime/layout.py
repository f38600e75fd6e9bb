"""Tell attention which of a batch's packed rows belong together.

The native kernel reads the packed rows as they are. Stock operators need a padded batch, and index arrays that
lead into it and back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from t5serve.runtime.arrays import Arrays, Floats, Integers
from t5serve.runtime.bias import AttentionBias

PADDED_LAYOUT = (
    "query_rows",
    "query_positions",
    "token_slots",
    "plain_positions",
    "is_plain",
    "has_pads",
)


@dataclass(frozen=True)
class Tiling:
    """The shapes of a padded batch that suit a device."""

    max_untiled: int  # texts up to this long attend in one piece
    tile_size: int  # queries per tile for longer texts, whose memory is then linear in their length
    key_multiple: int  # the number of keys is rounded up to this


class SequenceLayout(NamedTuple):
    """Where one sequence's queries and keys lie. Its queries are the next rows of the batch."""

    num_queries: int
    key_rows: Integers
    first_position: int = 0  # where its first query stands among its keys
    head_mask: Floats | None = None  # [layers, heads]
    key_positions: Integers | None = None  # where each key stands, in ascending order; None is 0, 1, 2 and so on


def attention_inputs(texts: Sequence[SequenceLayout], bias: AttentionBias, tiling: Tiling | None) -> Arrays:
    """The graph's inputs, by name: `AttentionInputs` in the exporter's model/packed.py gives their shapes.

    Without a tiling they are for the native kernel.
    """
    num_layers, num_heads, _ = bias.tables.shape
    query_starts = [0]
    first_positions = []
    num_keys = []
    has_gaps = False
    head_mask = np.ones((num_layers, len(texts), num_heads), np.float32)
    for index, text in enumerate(texts):
        query_starts.append(query_starts[-1] + text.num_queries)
        first_positions.append(text.first_position)
        num_keys.append(len(text.key_rows))
        if text.key_positions is not None:
            has_gaps |= bool(text.key_positions[-1] >= len(text.key_positions))
        if text.head_mask is not None:
            head_mask[:, index] = text.head_mask
    key_rows = pad_rows([text.key_rows for text in texts], tiling.key_multiple if tiling else 1)
    key_positions = np.arange(key_rows.shape[1])[None, None]  # as a rule all texts share these, and so one bias
    if has_gaps:
        key_positions = key_positions.repeat(len(texts), axis=0)
        for [positions], text in zip(key_positions, texts, strict=True):
            if text.key_positions is not None:
                positions[: len(text.key_positions)] = text.key_positions

    inputs: Arrays = {
        "query_starts": np.array(query_starts),
        "first_positions": np.array(first_positions),
        "num_keys": np.array(num_keys),
        "key_rows": key_rows,
        "key_positions": key_positions,
        "bias_tables": bias.tables,
        "bucket_lookup": bias.lookup,
        "head_mask": head_mask,
    }
    if tiling:
        inputs |= _padded_layout(texts, key_positions, bias, tiling)
    return inputs


def pad_rows(lists: Sequence[Integers], multiple: int = 1) -> Integers:
    """Pad lists of rows to [lists, longest], each with its own first row, so that no text reads another's."""
    if len(lists) == multiple == 1:
        return lists[0][None]
    padded = np.empty((len(lists), round_up(max(map(len, lists)), multiple)), np.int64)
    for index, rows in enumerate(lists):
        padded[index, : len(rows)] = rows
        padded[index, len(rows) :] = rows[0]
    return padded


def tile_queries(lengths: Sequence[int], tile_size: int) -> tuple[Integers, Integers]:
    """The packed row of each query, [tiles, texts, tile size], and where each token lies in that array, flattened."""
    sizes = np.array(lengths)[:, None]
    positions = np.arange(round_up(max(lengths), tile_size))
    # A slot past a text's end repeats its last row. Its result is never read.
    rows = sizes.cumsum(axis=0) - sizes + np.minimum(positions, sizes - 1)  # [texts, tiles * tile size]
    query_rows = rows.reshape(len(lengths), -1, tile_size).swapaxes(0, 1)
    slots = np.arange(rows.size).reshape(query_rows.shape).swapaxes(0, 1).reshape(rows.shape)
    return np.ascontiguousarray(query_rows), slots[positions < sizes]


def _padded_layout(
    texts: Sequence[SequenceLayout], key_positions: Integers, bias: AttentionBias, tiling: Tiling
) -> Arrays:
    lengths = [text.num_queries for text in texts]
    tile_size = max(lengths) if max(lengths) <= tiling.max_untiled else tiling.tile_size
    query_rows, token_slots = tile_queries(lengths, tile_size)
    num_tiles = len(query_rows)
    first_positions = [text.first_position for text in texts]
    if len(set(first_positions)) == 1:
        first_positions = first_positions[:1]  # then one bias serves all texts
    within_text = np.arange(num_tiles * tile_size).reshape(num_tiles, 1, tile_size, 1)
    query_positions = within_text + np.array(first_positions)[:, None, None]

    # The lookup is widened to every relative position that occurs, so that key minus query indexes it directly.
    lookup = np.pad(bias.lookup, int(max(key_positions.max(), query_positions.max())), mode="edge")
    query_positions -= len(lookup) // 2
    # In a plain batch the graph builds one bias for all layers, and skips the head mask.
    has_one_bias = (bias.tables == bias.tables[0]).all()
    is_plain = num_tiles == 1 and has_one_bias and all(text.head_mask is None for text in texts)
    return {
        "query_rows": query_rows,
        "query_positions": query_positions,  # [tiles, texts or 1, tile size, 1]
        "token_slots": token_slots,
        "plain_positions": query_positions[0] if is_plain else query_positions[0, :, :0],
        "is_plain": np.array([is_plain]),
        "has_pads": np.array([any(len(text.key_rows) < key_positions.shape[2] for text in texts)]),
        "bucket_lookup": lookup,
    }


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
