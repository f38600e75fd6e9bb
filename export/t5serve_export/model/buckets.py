"""T5's bucket function: which learned bias a key gets, given where it stands relative to the query."""

import math

import torch
from torch import Tensor


def bucket_lookup(num_buckets: int, max_distance: int, *, bidirectional: bool) -> Tensor:
    """The bucket of each relative position (key minus query) from -max_distance to max_distance.

    Keys further away share the bucket at that end, so these integers are the whole function. The graph and
    the server only index them.
    """
    relative = torch.arange(-max_distance, max_distance + 1)
    if not bidirectional:
        # A decoder sees no later keys, and spends all its buckets on the past.
        return _by_distance((-relative).clamp(min=0), num_buckets, max_distance)
    half = num_buckets // 2
    return _by_distance(relative.abs(), half, max_distance) + torch.where(relative > 0, half, 0)


def _by_distance(distance: Tensor, num_buckets: int, max_distance: int) -> Tensor:
    """Half of the buckets hold one distance each. The others widen geometrically up to max_distance."""
    num_exact = num_buckets // 2
    # Some distances lie exactly on an edge (16, 32 and 64 in T5), where rounding picks the bucket. These are
    # the float32 steps that transformers takes, in its order.
    growth = (distance.clamp(min=num_exact).float() / num_exact).log() / math.log(max_distance / num_exact)
    wide = num_exact + (growth * (num_buckets - num_exact)).long()
    return torch.where(distance < num_exact, distance, wide.clamp(max=num_buckets - 1))
