"""Attention, and T5's relative position bias. docs/attention.md tells the same in prose.

Shapes: T tokens in the batch, packed in one list. B texts, H heads, L keys per text. Queries come in tiles
of Q, and a short text is a single tile.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from t5serve.bundle.manifest import Architecture
from t5serve_export.graph.fused_attention import call_fused
from t5serve_export.model.buckets import bucket_lookup


class Layout(NamedTuple):
    """Leads from packed tokens to the rectangle that attention works on, and back."""

    query_rows: Tensor  # [tiles, B, Q] the packed row of each query
    key_rows: Tensor  # [B, L] the packed row of each key
    key_mask: Tensor  # [B, L] 0, or -inf on padding
    token_slots: Tensor  # [T] where each token lies in query_rows, flattened


class RelativeBias(nn.Module):
    """One learned number for each head and each bucket of relative positions."""

    lookup: Tensor

    def __init__(self, arch: Architecture, bidirectional: bool) -> None:
        super().__init__()
        self.max_distance = arch.max_distance
        self.weight = nn.Parameter(torch.empty(arch.num_buckets, arch.num_heads))
        with torch.device("cpu"):
            lookup = bucket_lookup(arch.num_buckets, arch.max_distance, bidirectional=bidirectional)
        self.register_buffer("lookup", lookup, persistent=False)

    def forward(self, layout: Layout, first_query: int) -> Tensor:
        """A strip of bias, [1, H, Q, (tiles - 1) * Q + L], in which every tile finds its own L columns.

        The bias depends on key minus query alone, so moving one tile down is the same as moving Q keys to
        the left. For a single tile the strip is just the [L, L] bias.
        """
        num_tiles, _, tile_size = layout.query_rows.shape
        query = first_query + torch.arange(tile_size)[:, None]  # a decoder's queries come after its past
        key = torch.arange((1 - num_tiles) * tile_size, layout.key_rows.shape[1])
        relative = (key - query).clamp(-self.max_distance, self.max_distance)
        by_position = pick(self.weight, self.lookup)  # [2 * max_distance + 1, H]
        return pick(by_position, relative + self.max_distance).permute(2, 0, 1)[None]


def no_bias(layout: Layout) -> Tensor:
    """A strip of zeros that all heads share."""
    num_tiles, _, tile_size = layout.query_rows.shape
    return torch.zeros(1, 1, tile_size, (num_tiles - 1) * tile_size + layout.key_rows.shape[1])


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, key_mask: Tensor, scale: float) -> Tensor:
    """Attention itself. In the exported graph a fused kernel does these same steps.

    queries and the result: [tiles, B, Q, H * d_kv]. keys and values: [B, H, L, d_kv].
    """
    if torch.onnx.is_in_onnx_export():
        return call_fused(queries, keys, values, bias, key_mask, scale)
    num_tiles, _, tile_size, _ = queries.shape
    _, num_heads, num_keys, d_kv = keys.shape
    contexts = []
    for index, tile in enumerate(queries):
        start = (num_tiles - 1 - index) * tile_size
        by_head = tile.unflatten(-1, (num_heads, d_kv)).transpose(1, 2)  # [B, H, Q, d_kv]
        # The classic scale is 1/sqrt(d_kv). T5's is 1: it builds that factor into the initial weights.
        scores = scale * by_head.float() @ keys.float().mT  # [B, H, Q, L]
        scores += bias[..., start : start + num_keys] + key_mask[:, None, None, :]
        weights = scores.softmax(dim=-1).to(values.dtype)  # float32 up to here, in every precision
        contexts.append((weights @ values).transpose(1, 2).flatten(2))
    return torch.stack(contexts)


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.num_heads, self.d_kv, self.scale = arch.num_heads, arch.d_kv, arch.attention_scale
        self.width = arch.num_heads * arch.d_kv
        self.query = nn.Linear(arch.d_model, self.width, arch.linear_bias)
        self.key = nn.Linear(arch.d_model, self.width, arch.linear_bias)
        self.value = nn.Linear(arch.d_model, self.width, arch.linear_bias)
        self.output = nn.Linear(self.width, arch.d_model, arch.linear_bias)

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        bias: Tensor,
        *,
        head_mask: Tensor | None = None,
        source: Tensor | None = None,
        past: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """x: [T, d_model]. head_mask: [T, H, 1]. Returns the update to x, and what went into it.

        Keys and values are made from `source`, by default x itself, and come after those of the `past`.
        """
        source = x if source is None else source
        queries, keys, values = self.query(x), self.key(source), self.value(source)  # [T, H * d_kv]
        if past is not None:
            keys, values = torch.cat([past[0], keys]), torch.cat([past[1], values])

        # Seen as [T * H, d_kv], one gather pads the keys and splits them by head.
        head_rows = layout.key_rows[:, None, :] * self.num_heads + torch.arange(self.num_heads)[:, None]
        context = attend(
            pick(queries, layout.query_rows),
            pick(keys.view(-1, self.d_kv), head_rows),
            pick(values.view(-1, self.d_kv), head_rows),
            bias.to(queries.dtype),
            layout.key_mask.to(queries.dtype),
            self.scale,
        )
        context = pick(context.view(-1, self.width), layout.token_slots)

        if head_mask is not None:  # a factor on a head's weights is the same factor on its weighted sum of values
            context = context.view(-1, self.num_heads, self.d_kv) * head_mask.to(context.dtype)
        return self.output(context.view(-1, self.width)), {"queries": queries, "keys": keys, "values": values}


def pick(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, spelled so that it traces to a single Gather."""
    return nn.functional.embedding(rows, table)
