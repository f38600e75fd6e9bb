"""The position bias and its buckets, read from the tables in the bundle. No inference is involved."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from t5serve.runtime.bundle import BIAS, Bundle
from t5serve.runtime.graph import Floats

Scalar = TypeVar("Scalar", bound=np.generic)


@dataclass(frozen=True)
class Bias:
    """One stack's bias: the encoder's or the decoder's."""

    tables: Floats  # [tables, buckets, heads]; one table if the layers share it
    lookup: NDArray[np.int32]  # the bucket of each relative position from -max_distance to max_distance

    @property
    def max_distance(self) -> int:
        return len(self.lookup) // 2

    def select(self, layers: list[int], heads: list[int]) -> "Bias":
        tables = self.tables if len(self.tables) == 1 else self.tables[layers]
        return Bias(tables[:, :, heads], self.lookup)

    def ranges(self) -> list[dict[str, Any]]:
        """The relative positions in each bucket that can occur. None is an open end."""
        ranges = []
        for bucket in np.unique(self.lookup).tolist():
            first, last = (np.flatnonzero(self.lookup == bucket)[[0, -1]] - self.max_distance).tolist()
            ranges.append(
                {
                    "bucket": bucket,
                    "min": None if first == -self.max_distance else first,
                    "max": None if last == self.max_distance else last,
                }
            )
        return ranges

    def buckets(self, num_queries: int, num_keys: int) -> NDArray[np.int32]:
        """[queries, keys]"""
        return _spread(self._diagonal_buckets(num_queries, num_keys), num_keys)

    def position_bias(self, num_queries: int, num_keys: int) -> Floats:
        """[tables, heads, queries, keys]"""
        by_diagonal = self.tables.swapaxes(1, 2).take(self._diagonal_buckets(num_queries, num_keys), axis=2)
        return _spread(by_diagonal, num_keys)

    def _diagonal_buckets(self, num_queries: int, num_keys: int) -> NDArray[np.int32]:
        clipped = _diagonals(num_queries, num_keys).clip(-self.max_distance, self.max_distance)
        return np.asarray(self.lookup[clipped + self.max_distance])


def load_biases(bundle: Bundle) -> dict[str, Bias]:
    """By stack. A checkpoint that holds only an encoder has no "decoder"."""
    tensors = safetensors.numpy.load_file(bundle.folder / BIAS)
    stacks = [stack for stack in ("encoder", "decoder") if f"{stack}.tables" in tensors]
    return {stack: Bias(tensors[f"{stack}.tables"], tensors[f"{stack}.lookup"]) for stack in stacks}


def relative_positions(num_queries: int, num_keys: int) -> NDArray[np.int32]:
    """[queries, keys]: key minus query."""
    return _spread(_diagonals(num_queries, num_keys), num_keys)


def _diagonals(num_queries: int, num_keys: int) -> NDArray[np.int32]:
    """Key minus query is the same along each diagonal of the matrix. These are its values, in order."""
    return np.arange(1 - num_queries, num_keys, dtype=np.int32)


def _spread(by_diagonal: NDArray[Scalar], num_keys: int) -> NDArray[Scalar]:
    """The matrix that has these values on its diagonals, as a view that takes no memory of its own."""
    return np.lib.stride_tricks.sliding_window_view(by_diagonal, num_keys, axis=-1)[..., ::-1, :]
