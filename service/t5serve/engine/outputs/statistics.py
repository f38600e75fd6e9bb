"""What each head does on average, over a text's queries. No n x n matrix is ever whole in memory."""

import numpy as np

from t5serve.engine.outputs.attention import HeadSelection, TappedAttention
from t5serve.engine.outputs.bias import diagonals
from t5serve.engine.outputs.tensors import Tensors
from t5serve.runtime.arrays import Floats, Integers


def write_head_statistics(
    tensors: Tensors, selection: HeadSelection, attention: TappedAttention, query_positions: Integers
) -> None:
    """Write each head's entropy, distance and buckets. The last two follow from the weight on each diagonal."""
    num_rows = int(query_positions[-1]) + 1
    shares = np.zeros(num_rows, np.float32)  # each row's share in the mean
    shares[query_positions] = 1 / len(query_positions)
    relative_positions = diagonals(num_rows, attention.count_keys(selection.layers.indices[0]))
    # What the weight on each diagonal adds to each statistic: [diagonals] or [diagonals, buckets].
    by_statistic = {"head_distance": np.abs(relative_positions)}
    if learned := selection.learned_bias:
        num_buckets = learned.tables.shape[1]
        by_statistic["head_buckets"] = np.eye(num_buckets, dtype=np.int32)[learned.buckets(relative_positions)]

    num_heads = len(selection.heads.distinct)
    for layer, slot in selection.layers.first_slots.items():
        entropy = np.zeros(num_heads)
        by_diagonal = np.zeros((num_heads, len(relative_positions)))
        for block in selection.blocks(attention, layer, np.arange(num_rows)):
            block_entropy, block_by_diagonal = _sum_over_queries(block.scores, shares[block.rows])
            entropy[block.heads] += block_entropy
            first = num_rows - block.rows.stop  # the diagonal of the block's bottom left corner
            by_diagonal[block.heads, first : first + block_by_diagonal.shape[1]] += block_by_diagonal
        sums = {"head_entropy": entropy} | {name: by_diagonal @ added for name, added in by_statistic.items()}
        for name, total in sums.items():
            tensors.write(name, total.astype(np.float32), at=(slot, selection.heads.slots))
    for name in ("head_entropy", *by_statistic):
        selection.copy_repeats(tensors.arrays[name], selection.layers)


def _sum_over_queries(scores: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """[heads, queries, keys] -> each head's entropy, and its weight on each diagonal, summed by the queries' shares.

    A weight is exp(score) / total. The weights themselves are never made, which saves passes over the block.
    """
    exponentials, in_columns = _diagonals_as_columns(*scores.shape)
    np.exp(scores, out=exponentials)
    totals = exponentials.sum(axis=-1)
    # -sum(weight * log(weight)), with log(weight) = score - log(total)
    entropy = np.log(totals) - np.vecdot(exponentials, scores) / totals
    by_diagonal = (shares / totals)[:, None] @ in_columns
    return entropy @ shares, by_diagonal[:, 0]


def _diagonals_as_columns(num_heads: int, num_queries: int, num_keys: int) -> tuple[Floats, Floats]:
    """Two views of the same zeros: [heads, queries, keys] to write to, and [heads, queries, diagonals] to read.

    Rows that are written with one width, and read with a width of one more, each shift left by one. That lines
    each diagonal up in a column, from the bottom left to the top right:

        a b c      . a b c
        d e f      d e f .
    """
    num_diagonals = num_queries + num_keys - 1
    width = num_diagonals + 1
    first = num_queries - 1
    memory = np.zeros((num_heads, first + num_queries * width), np.float32)
    written = memory[:, first : first + num_queries * num_diagonals].reshape(num_heads, num_queries, num_diagonals)
    read = memory[:, : num_queries * width].reshape(num_heads, num_queries, width)
    return written[:, :, :num_keys], read[:, :, :num_diagonals]
