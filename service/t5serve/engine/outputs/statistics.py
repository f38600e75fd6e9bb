"""What each head does on average, over a text's queries. No n x n matrix is ever whole in memory."""

from dataclasses import dataclass

import numpy as np

from t5serve.engine.outputs.attention import HeadSelection, TappedAttention
from t5serve.engine.outputs.bias import diagonals
from t5serve.runtime.interface import Floats

TINY = np.finfo(np.float32).tiny  # keeps the logarithm of a weight of 0 finite


@dataclass(frozen=True)
class HeadStatistics:
    entropy: Floats  # [layers, heads], in nats
    distance: Floats  # [layers, heads], in tokens
    buckets: Floats | None  # [layers, heads, buckets]


def head_statistics(selection: HeadSelection, attention: TappedAttention, num_queries: int) -> HeadStatistics:
    bias = selection.bias
    shape = (len(selection.layers), len(selection.heads))
    num_buckets = 0 if bias is None else bias.tables.shape[1]
    entropy = np.zeros(shape)
    distance = np.zeros(shape)
    buckets = np.zeros((*shape, num_buckets))

    for block in selection.blocks(attention, np.arange(num_queries)):
        weights = block.weights
        place = (block.layer, block.heads)
        logarithms = np.log(np.maximum(weights, TINY))
        entropy[place] -= np.vecdot(weights, logarithms).sum(axis=1)

        by_diagonal = _sum_diagonals(weights)
        relative_positions = diagonals(*weights.shape[1:]) - np.int32(block.rows.start)
        distance[place] += by_diagonal @ np.abs(relative_positions)
        if bias is not None:
            buckets[place] += by_diagonal @ np.eye(num_buckets, dtype=np.float32)[bias.buckets(relative_positions)]

    def mean(total: np.ndarray) -> Floats:
        return (total / num_queries).astype(np.float32)

    return HeadStatistics(mean(entropy), mean(distance), mean(buckets) if num_buckets else None)


def _sum_diagonals(weights: Floats) -> Floats:
    """[heads, queries, keys] -> [heads, diagonals], from the bottom left to the top right.

    Rows that are written with one width, and read with a width of one less, each shift right by one. Taken from
    the last query to the first, that lines each diagonal up in a column.
    """
    num_heads, num_queries, num_keys = weights.shape
    num_diagonals = num_queries + num_keys - 1
    written = np.zeros((num_heads, num_queries, num_diagonals + 1), np.float32)
    written[:, :, :num_keys] = weights[:, ::-1]
    flat = written.reshape(num_heads, -1)[:, : num_queries * num_diagonals]
    return np.asarray(flat.reshape(num_heads, num_queries, num_diagonals).sum(axis=1))
