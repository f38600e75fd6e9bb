"""The position bias and its buckets, read from the tables in the bundle. No inference is involved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from t5serve.bundle.folder import BIAS, Bundle
from t5serve.bundle.manifest import Architecture
from t5serve.engine.requests import BiasRequest, select
from t5serve.errors import RequestError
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
    """By stack. A checkpoint that holds only an encoder has no "decoder", and a classic one has neither."""
    tensors = safetensors.numpy.load_file(bundle.folder / BIAS)
    stacks = [stack for stack in ("encoder", "decoder") if f"{stack}.tables" in tensors]
    return {stack: Bias(tensors[f"{stack}.tables"], tensors[f"{stack}.lookup"]) for stack in stacks}


def no_bias_error(arch: Architecture, param: str | None = None) -> RequestError:
    message = f"A {arch.family} model has no position bias: it adds {arch.positions} positions to its embeddings."
    return RequestError("unsupported_output", message, param)


def describe_bias(
    request: BiasRequest, arch: Architecture, biases: dict[str, Bias], check_size: Callable[[int], None]
) -> dict[str, Any]:
    """The reply of /bias. `check_size` is told its number of values before they are made."""
    if not biases:
        raise no_bias_error(arch)
    if request.stack not in biases:
        message = "This checkpoint holds only an encoder, so there is no decoder table. Use stack=encoder."
        raise RequestError("unsupported_output", message, "stack")
    if request.query_length is None and request.key_length is not None:
        raise RequestError("invalid_value", "key_length needs query_length. Give both.", "query_length")
    bias = biases[request.stack]
    num_layers = len(bias.tables) if arch.bias_per_layer else arch.num_layers
    bias = bias.select(select(request.layers, num_layers, "layers"), select(request.heads, arch.num_heads, "heads"))
    num_tables, num_buckets, num_heads = bias.tables.shape
    num_queries = request.query_length or 0
    num_keys = request.key_length or num_queries
    check_size(bias.tables.size + (2 + num_tables * num_heads) * num_queries * num_keys)
    fields: dict[str, Any] = {
        "num_buckets": num_buckets,
        "max_distance": bias.max_distance,
        "bidirectional": request.stack == "encoder",
        "ranges": bias.ranges(),
        "table": bias.tables,
    }
    if num_queries:
        fields["relative_positions"] = relative_positions(num_queries, num_keys)
        fields["buckets"] = bias.buckets(num_queries, num_keys)
        fields["position_bias"] = bias.position_bias(num_queries, num_keys)
    return fields


def relative_positions(num_queries: int, num_keys: int) -> NDArray[np.int32]:
    """[queries, keys]: key minus query."""
    return _spread(_diagonals(num_queries, num_keys), num_keys)


def _diagonals(num_queries: int, num_keys: int) -> NDArray[np.int32]:
    """Key minus query is the same along each diagonal of the matrix. These are its values, in order."""
    return np.arange(1 - num_queries, num_keys, dtype=np.int32)


def _spread(by_diagonal: NDArray[Scalar], num_keys: int) -> NDArray[Scalar]:
    """The matrix that has these values on its diagonals, as a view that takes no memory of its own."""
    return np.lib.stride_tricks.sliding_window_view(by_diagonal, num_keys, axis=-1)[..., ::-1, :]
