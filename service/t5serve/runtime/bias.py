"""The relative position bias: a bucket for each relative position, and a value for each bucket and head."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from t5serve.bundle.folder import BIAS, Bundle
from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Floats, Integers


@dataclass(frozen=True)
class BiasTables:
    """One stack's bias, as the checkpoint or a `bias_override` gives it."""

    tables: Floats  # [tables, buckets, heads]; one table if the layers share it
    lookup: NDArray[np.int32]  # the bucket of each relative position from -max_distance to max_distance

    @classmethod
    def from_override(cls, values: Floats) -> Self:
        """The bias of a `bias_override`, [tables, heads, relative positions], with a bucket for each position."""
        return cls(values.swapaxes(1, 2), np.arange(values.shape[2], dtype=np.int32))

    @property
    def max_distance(self) -> int:
        return len(self.lookup) // 2

    @cached_property
    def reach(self) -> int:
        """The distance from which the bias no longer changes, in either direction. T5's is 91."""
        by_position = self.tables[:, self.lookup]
        differs_from_next = (by_position[:, :-1] != by_position[:, 1:]).any(axis=(0, 2))
        relative_positions = np.flatnonzero(differs_from_next) - self.max_distance
        return int(np.maximum(-relative_positions, relative_positions + 1).max(initial=0))

    def table_of(self, layer: int) -> Floats:
        """One layer's table: [heads, buckets]."""
        return np.asarray(self.tables[min(layer, len(self.tables) - 1)].T)

    def buckets(self, relative_positions: NDArray[np.int32]) -> NDArray[np.int32]:
        clipped = relative_positions.clip(-self.max_distance, self.max_distance)
        return np.asarray(self.lookup[clipped + self.max_distance])

    def ranges(self) -> list[dict[str, int | None]]:
        """The relative positions in each bucket that can occur. None is an open end."""
        ranges = []
        for bucket in np.unique(self.lookup).tolist():
            positions = np.flatnonzero(self.lookup == bucket) - self.max_distance
            lowest = None if positions[0] == -self.max_distance else int(positions[0])
            highest = None if positions[-1] == self.max_distance else int(positions[-1])
            ranges.append({"bucket": bucket, "min": lowest, "max": highest})
        return ranges


def load_bias_tables(bundle: Bundle) -> dict[str, BiasTables]:
    """Each stack's bias. A checkpoint that holds only an encoder has no "decoder", and a classic one has neither."""
    tensors = safetensors.numpy.load(bundle.read(BIAS))
    by_stack = {}
    for stack in ("encoder", "decoder"):
        if f"{stack}.tables" in tensors:
            by_stack[stack] = BiasTables(tensors[f"{stack}.tables"], tensors[f"{stack}.lookup"])
    return by_stack


@dataclass(frozen=True)
class AttentionBias:
    """The bias as the graph takes it."""

    tables: Floats  # [layers, heads, buckets]
    lookup: Integers  # the bucket of each relative position from -max_distance to max_distance

    @classmethod
    def from_tables(cls, bias: BiasTables | None, arch: Architecture) -> Self:
        if bias is None:  # one bucket of 0
            return cls(np.zeros((arch.num_layers, arch.num_heads, 1), np.float32), np.zeros(3, np.int64))
        by_head = bias.tables.swapaxes(1, 2)
        by_layer = np.broadcast_to(by_head, (arch.num_layers, *by_head.shape[1:]))
        return cls(np.ascontiguousarray(by_layer), bias.lookup.astype(np.int64))

    def scaled(self, factors: Floats) -> "AttentionBias":
        return AttentionBias(self.tables * factors[:, :, None], self.lookup)

    def causal(self) -> "AttentionBias":
        """This bias with a causal mask: one more bucket, of -inf, which all later keys fall into."""
        hidden_bucket = self.tables.shape[2]
        tables = np.pad(self.tables, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf)
        is_later = np.arange(len(self.lookup)) > len(self.lookup) // 2
        return AttentionBias(tables, np.where(is_later, hidden_bucket, self.lookup))
