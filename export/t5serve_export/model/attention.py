"""Attention with T5's relative position bias. docs/attention.md works an example.

This is the definition. The native kernel and the graph's stock operators are faster forms of it, and the tests
hold both equal to it.
"""

import torch
from torch import Tensor


def position_bias(table: Tensor, bucket_lookup: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """A learned number for each head, query and key, which depends only on how far the key is from the query.

    table: [heads, buckets]
    bucket_lookup: the bucket of each relative position from -max_distance to max_distance; see buckets.py
    """
    max_distance = len(bucket_lookup) // 2
    relative_positions = key_positions[None, :] - query_positions[:, None]  # [queries, keys]
    clipped = relative_positions.clamp(-max_distance, max_distance)
    buckets = bucket_lookup[clipped + max_distance]
    return table[:, buckets]  # [heads, queries, keys]


def attend(
    queries: Tensor,  # [batch, heads, queries, d_kv]
    keys: Tensor,  # [batch, heads, keys, d_kv]
    values: Tensor,  # [batch, heads, keys, d_kv]
    bias: Tensor,  # [heads, queries, keys]
    key_mask: Tensor,  # [batch, keys], False on padding
    head_mask: Tensor,  # [batch, heads], a factor on each head's weights
    scale: float,
) -> Tensor:
    # The classic scale is 1/sqrt(d_kv). T5's is 1: it builds that factor into the initial weights.
    scores = scale * queries @ keys.mT  # [batch, heads, queries, keys]
    scores = scores + bias
    scores = scores.masked_fill(~key_mask[:, None, None, :], -torch.inf)
    weights = scores.softmax(dim=-1)
    weights = weights * head_mask[:, :, None, None]
    return weights @ values  # [batch, heads, queries, d_kv]
