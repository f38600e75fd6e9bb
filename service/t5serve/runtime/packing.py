"""Pack a batch's texts end to end into one list of rows, and take the graph's outputs apart again."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Activations, Arrays, Integers


def tap_names(kinds: Sequence[str], num_layers: int) -> list[str]:
    names = []
    for layer in range(num_layers):
        names += [f"{kind}.{layer}" for kind in kinds]
    return names


def tap_width(tap: str, arch: Architecture) -> int:
    kind = tap.partition(".")[0]
    if kind in ("encoding", "hidden_states"):
        return arch.d_model
    return arch.d_ff if kind == "ffn_activations" else arch.attention_width


def tap_input(tap: str) -> str:
    """The graph's input that lists the rows which are wanted of a tap."""
    return f"{tap}.rows"


def edit_input(site: str, field: str) -> str:
    """The graph's input for one field of a site's `Edits`, which the exporter's model/packed.py defines."""
    return f"{site}.{field}"


def live_rows_input(layer: int) -> str:
    return f"layer.{layer}.num_live_rows"


def cache_input(name: str) -> str:
    return f"{name}.cache"


def cache_output(name: str) -> str:
    return f"{name}.updated"


class TapSelection:
    """The packed rows that a batch wants of each tap, and whose they are."""

    def __init__(self, num_texts: int) -> None:
        self.rows: dict[str, list[Integers]] = defaultdict(list)  # by tap
        self._num_rows: dict[str, int] = defaultdict(int)
        self._parts: list[dict[str, slice]] = [{} for _ in range(num_texts)]

    def add(self, text: int, taps: Collection[str], rows: Integers) -> None:
        for tap in taps:
            start = self._num_rows[tap]
            self.rows[tap].append(rows)
            self._num_rows[tap] += len(rows)
            self._parts[text][tap] = slice(start, start + len(rows))

    def inputs(self) -> Arrays:
        return {tap_input(tap): np.concatenate(rows) for tap, rows in self.rows.items()}

    def split(self, outputs: Arrays) -> list[Activations]:
        """Views of the graph's outputs, for each text."""
        by_text = []
        for parts in self._parts:
            by_text.append({tap: outputs[tap][part] for tap, part in parts.items()})
        return by_text


def row_ranges(lengths: Sequence[int]) -> list[Integers]:
    """Each text's rows."""
    ranges = []
    start = 0
    for length in lengths:
        ranges.append(np.arange(start, start + length))
        start += length
    return ranges


def count_leading_equals(ids: Integers) -> int:
    """The number of ids at the start that equal the first."""
    differs = ids != ids[0]
    return int(differs.argmax()) if differs.any() else len(ids)


def absolute_positions(arch: Architecture, ids: Integers) -> Integers:
    if arch.pad_position is None:
        return np.arange(len(ids))
    is_counted = ids != arch.pad_position
    return np.asarray(arch.pad_position + is_counted.cumsum() * is_counted)
