"""How a batch of texts is laid out for the graph.

The graph keeps all tokens of a batch in one packed list of T rows, so its matrix products see no padding.
Only attention needs a rectangle of B texts by L positions. The index arrays made here lead from the packed
rows into that rectangle and back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tiling:
    """The shapes that suit a device."""

    max_untiled: int  # texts up to this long attend in one piece
    tile_size: int  # queries per tile for longer texts, whose memory is then linear in their length
    length_multiple: int  # L is rounded up to this


def lay_out(lengths: Sequence[int], tiling: Tiling) -> dict[str, NDArray[np.generic]]:
    """The graph's layout inputs, by name. `Layout` in the exporter's attention.py gives their shapes."""
    sizes = np.array(lengths)[:, None]  # [B, 1]
    starts = np.cumsum(sizes, axis=0) - sizes
    longest = _round_up(max(lengths), tiling.length_multiple)
    tile_size = longest if longest <= tiling.max_untiled else tiling.tile_size
    positions = np.arange(_round_up(longest, tile_size))

    # A slot past a text's end repeats its last row. As a key it is masked, and as a query it is never read.
    rows = starts + np.minimum(positions, sizes - 1)  # [B, tiles * tile_size]
    real = positions < sizes

    def tiled(array: NDArray[np.int64]) -> NDArray[np.int64]:
        return array.reshape(len(lengths), -1, tile_size).swapaxes(0, 1)

    query_rows = np.ascontiguousarray(tiled(rows))  # [tiles, B, tile_size]
    slots = np.empty_like(rows)
    tiled(slots)[...] = np.arange(rows.size).reshape(query_rows.shape)
    return {
        "query_rows": query_rows,
        "key_rows": np.ascontiguousarray(rows[:, :longest]),
        "key_mask": np.where(real[:, :longest], np.float32(0), np.float32(-np.inf)),
        "token_slots": slots[real],
    }


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
