"""The position bias and its buckets, read from the tables in the bundle. No inference is involved.

A relative position is key minus query, so it is the same along each diagonal of a [queries, keys] matrix. Such a
matrix is kept as the list of its diagonals, and `spread` shows it whole at no cost in memory.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from t5serve.bundle.manifest import Architecture
from t5serve.engine.cost import MemoryEstimate
from t5serve.engine.indices import select
from t5serve.engine.requests import BiasRequest
from t5serve.errors import RequestError
from t5serve.runtime.bias import BiasTables
from t5serve_client.results import BiasResult

Scalar = TypeVar("Scalar", bound=np.generic)


def diagonals(num_queries: int, num_keys: int) -> NDArray[np.int32]:
    """The relative position on each diagonal, from the bottom left to the top right."""
    return np.arange(1 - num_queries, num_keys, dtype=np.int32)


def spread(by_diagonal: NDArray[Scalar], num_keys: int) -> NDArray[Scalar]:
    """[..., diagonals] -> [..., queries, keys], as a view."""
    return np.lib.stride_tricks.sliding_window_view(by_diagonal, num_keys, axis=-1)[..., ::-1, :]


def no_bias_error(arch: Architecture, param: str | None = None) -> RequestError:
    cause = f"A {arch.family} model has no position bias: it adds {arch.positions} positions to its embeddings."
    return RequestError("unsupported_output", cause, param=param)


def bias_memory(request: BiasRequest, arch: Architecture, by_stack: dict[str, BiasTables]) -> MemoryEstimate:
    _, table_indices, heads = _selected(request, arch, by_stack)
    num_queries = request.query_length or 0
    num_keys = request.key_length or num_queries
    num_maps = len(table_indices) * len(heads)
    num_values = num_maps * arch.num_buckets + (2 + num_maps) * num_queries * num_keys
    return MemoryEstimate(num_values=num_values, remedies=["lower query_length or key_length", "select fewer heads"])


def describe_bias(request: BiasRequest, arch: Architecture, by_stack: dict[str, BiasTables]) -> BiasResult:
    bias, table_indices, heads = _selected(request, arch, by_stack)
    num_queries = request.query_length or 0
    num_keys = request.key_length or num_queries
    table = bias.tables[table_indices][:, :, heads]
    matrices: dict[str, Any] = {}
    if num_queries:
        relative_positions = diagonals(num_queries, num_keys)
        buckets = bias.buckets(relative_positions)
        matrices["relative_positions"] = spread(relative_positions, num_keys)
        matrices["buckets"] = spread(buckets, num_keys)
        matrices["position_bias"] = spread(table.swapaxes(1, 2).take(buckets, axis=2), num_keys)
    return BiasResult(
        num_buckets=arch.num_buckets,
        max_distance=bias.max_distance,
        bidirectional=request.stack == "encoder",
        ranges=bias.ranges(),
        table=table,
        **matrices,
    )


def _selected(
    request: BiasRequest, arch: Architecture, by_stack: dict[str, BiasTables]
) -> tuple[BiasTables, list[int], list[int]]:
    """The stack's bias, and the tables and heads that the request selects of it."""
    if not by_stack:
        raise no_bias_error(arch)
    if request.stack not in by_stack:
        cause = "This checkpoint holds only an encoder, so there is no decoder table."
        raise RequestError("unsupported_output", cause, "leave out stack", param="stack")
    if request.query_length is None and request.key_length is not None:
        raise RequestError("invalid_value", "key_length needs query_length.", "give both", param="query_length")
    bias = by_stack[request.stack]
    num_layers = len(bias.tables) if arch.bias_per_layer else arch.num_layers
    layers = select(request.layers, num_layers, "layers")
    heads = select(request.heads, arch.num_heads, "heads")
    return bias, layers if arch.bias_per_layer else [0], heads
