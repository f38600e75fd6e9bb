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


def lay_out(lengths: Sequence[int], num_keys: Sequence[int], tiling: Tiling) -> dict[str, NDArray[np.generic]]:
    """The graph's layout inputs, by name. `Layout` in the exporter's attention.py gives their shapes."""
    sizes = np.array(lengths)[:, None]  # [B, 1]
    longest, most_keys = (_round_up(max(counts), tiling.length_multiple) for counts in (lengths, num_keys))
    tile_size = longest if longest <= tiling.max_untiled else tiling.tile_size
    positions = np.arange(_round_up(longest, tile_size))

    # A slot past a text's end repeats its last row. As a key it is masked, and as a query it is never read.
    rows = sizes.cumsum(axis=0) - sizes + np.minimum(positions, sizes - 1)  # [B, tiles * tile_size]
    slots = np.arange(rows.size).reshape(-1, len(lengths), tile_size).swapaxes(0, 1).reshape(rows.shape)
    visible = positions[:most_keys] < np.array(num_keys)[:, None]
    return {
        "query_rows": np.ascontiguousarray(rows.reshape(len(lengths), -1, tile_size).swapaxes(0, 1)),
        "key_rows": np.ascontiguousarray(rows[:, :most_keys]),
        "key_mask": np.where(visible, np.float32(0), np.float32(-np.inf)),
        "token_slots": slots[positions < sizes],
    }


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
