"""Attention weights, worked out from tapped queries and keys: the fused kernels keep none.

They are made in blocks of a few heads and rows, so that working memory stays small at any length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine.indices import select
from t5serve.engine.outputs.bias import diagonals, no_bias_error, spread
from t5serve.engine.outputs.tensors import Tensors
from t5serve.engine.requests import SharedOptions
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Activations, Floats, Integers, Mask
from t5serve.runtime.bias import BiasTables
from t5serve_client.errors import Remedy
from t5serve_client.results import Tensor

BLOCK_VALUES = 2**18
# A hidden key's score. It is finite, so where all keys are hidden they get equal weights, as in transformers.
HIDDEN_SCORE = -1e30
FEWER_HEADS = Remedy("select fewer layers and heads", option="heads")


@dataclass(frozen=True)
class TappedAttention:
    """One text's attention in every layer."""

    activations: Activations
    cross: bool = False  # the decoder's, on the source: it has taps of its own, and no bias
    causal: bool = False
    key_mask: Mask | None = None
    bias_scale: Floats | None = None  # [all layers, all heads]
    head_mask: Floats | None = None  # [all layers, all heads]

    def rows(self, kind: str, layer: int) -> Floats:
        prefix = "cross_" if self.cross else ""
        return self.activations[f"{prefix}{kind}.{layer}"]

    def count_keys(self, layer: int) -> int:
        """The number of keys up to the last visible one. Later ones get no weight, so they need no scores."""
        if self.key_mask is None:
            return len(self.rows("keys", layer))
        return len(self.key_mask) - int(self.key_mask[::-1].argmax())


@dataclass(frozen=True)
class Block:
    heads: slice  # slots among the distinct heads
    rows: slice  # slots among the query positions
    scores: Floats  # [heads, rows, keys], less each row's highest, so that exp cannot overflow


class Axis:
    """The layers or the heads that a request selects.

    An index may repeat. It is then worked out once and copied, so that no request costs more than the whole model.
    """

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices
        self.first_slots: dict[int, int] = {}  # by index
        for slot, index in enumerate(indices):
            self.first_slots.setdefault(index, slot)
        self.distinct = np.array(list(self.first_slots))
        self.slots = np.array(list(self.first_slots.values()))

    def __len__(self) -> int:
        return len(self.indices)

    def copy_repeats(self, tensor: Tensor) -> None:
        """Fill the slots of repeated indices, along the tensor's first dimension."""
        for slot, index in enumerate(self.indices):
            if slot != self.first_slots[index]:
                tensor[slot] = tensor[self.first_slots[index]]


def refuse_idle_selection(request: SharedOptions, params: Sequence[str] = ("layers", "heads")) -> None:
    """Refuse `layers` or `heads` in a request that has no output to select from."""
    for param in params:
        if getattr(request, param) is not None:
            cause = f"{param} selects from outputs such as the attentions, and none of them is asked for."
            remedies = (Remedy("add {}", "output_attentions", True), "leave it out")
            raise RequestError("invalid_value", cause, *remedies, param=param)


class HeadSelection:
    """The layers and heads that a request selects in one stack, and the tensors that are made for them."""

    def __init__(
        self, request: SharedOptions, arch: Architecture, learned: BiasTables | None, override: BiasTables | None = None
    ) -> None:
        self._arch = arch
        self.learned_bias = learned
        self.bias = override or learned
        if request.output_position_bias and self.bias is None:
            raise no_bias_error(arch, "output_position_bias")
        self.layers = Axis(select(request.layers, arch.num_layers, "layers"))
        self.heads = Axis(select(request.heads, arch.num_heads, "heads"))
        has_own_tables = arch.bias_per_layer if override is None else len(override.tables) > 1
        self._tables = self.layers if has_own_tables else Axis([0])
        self.shape = (len(self.layers), len(self.heads))
        self.bias_shape = (len(self._tables), len(self.heads))
        self.num_distinct = len(self.layers.distinct) * len(self.heads.distinct)

    def taps(self, kinds: Sequence[str]) -> list[str]:
        return [f"{kind}.{layer}" for kind in kinds for layer in self.layers.first_slots]

    def write_attentions(self, tensors: Tensors, name: str, attention: TappedAttention, positions: Integers) -> None:
        """Write the attention weights: [layers, heads, positions, keys]."""
        for layer, slot in self.layers.first_slots.items():
            for block in self.blocks(attention, layer, positions):
                weights = np.exp(block.scores, out=block.scores)
                factors = 1 / weights.sum(axis=-1, keepdims=True)  # the rest of the softmax
                if attention.head_mask is not None:
                    factors *= attention.head_mask[layer, self.heads.distinct[block.heads], None, None]
                weights *= factors
                keys = slice(weights.shape[-1])
                tensors.write(name, weights, at=(slot, self.heads.slots[block.heads], block.rows, keys))
        self.copy_repeats(tensors.arrays[name], self.layers)

    def write_position_bias(self, tensors: Tensors, length: int, positions: Integers) -> None:
        """Write the bias, not scaled: [tables, heads, positions, keys]."""
        assert self.bias is not None
        buckets = self.bias.buckets(diagonals(length, length))
        for layer, slot in self._tables.first_slots.items():
            table = self.bias.table_of(layer)[self.heads.distinct]
            for heads, rows in product(*self._block_ranges(len(positions), length)):
                values = spread(table[heads].take(buckets, axis=1), length)[:, positions[rows]]
                tensors.write("position_bias", values, at=(slot, self.heads.slots[heads], rows))
        self.copy_repeats(tensors.arrays["position_bias"], self._tables)

    def write_by_head(self, tensors: Tensors, kind: str, activations: Activations) -> None:
        """Write the queries, keys, values or heads' outputs: [layers, heads, n, d_kv]."""
        for layer, slot in self.layers.first_slots.items():
            by_head = self._by_head(activations[f"{kind}.{layer}"])
            for heads, rows in product(*self._block_ranges(by_head.shape[1], self._arch.d_kv)):
                values = by_head[self.heads.distinct[heads], rows]
                tensors.write(kind, values, at=(slot, self.heads.slots[heads], rows))
        self.copy_repeats(tensors.arrays[kind], self.layers)

    def copy_repeats(self, tensor: Tensor, layers: Axis) -> None:
        for slot in layers.slots:
            self.heads.copy_repeats(tensor[slot])
        layers.copy_repeats(tensor)

    def blocks(self, attention: TappedAttention, layer: int, positions: Integers) -> Iterator[Block]:
        """One layer's scores, before the softmax."""
        queries = self._by_head(attention.rows("queries", layer))
        num_keys = attention.count_keys(layer)
        keys = self._by_head(attention.rows("keys", layer))[:, :num_keys]
        bias = self._scaled_bias(attention, layer, queries.shape[1], num_keys)
        head_ranges, row_ranges = self._block_ranges(len(positions), num_keys)
        for heads in head_ranges:
            scaled_keys = keys[self.heads.distinct[heads]]
            scaled_keys *= self._arch.attention_scale
            for rows in row_ranges:
                index = (self.heads.distinct[heads, None], positions[rows])
                scores = queries[index] @ scaled_keys.mT
                if bias is not None:
                    scores += bias[index]
                if attention.key_mask is not None:
                    scores[:, :, ~attention.key_mask[:num_keys]] = HIDDEN_SCORE
                if attention.causal:
                    scores[:, np.arange(num_keys) > positions[rows, None]] = -np.inf
                scores -= scores.max(axis=-1, keepdims=True)
                yield Block(heads, rows, scores)

    def _scaled_bias(self, attention: TappedAttention, layer: int, num_queries: int, num_keys: int) -> Floats | None:
        """One layer's bias times `bias_scale`, as a view: [all heads, queries, keys]."""
        if self.bias is None or attention.cross:
            return None
        table = self.bias.table_of(layer)
        if attention.bias_scale is not None:
            table = table * attention.bias_scale[layer, :, None]
        buckets = self.bias.buckets(diagonals(num_queries, num_keys))
        return spread(table.take(buckets, axis=1), num_keys)

    def _block_ranges(self, num_rows: int, num_columns: int) -> tuple[list[slice], list[slice]]:
        """Ranges of the distinct heads, and ranges of the rows. A block is one of each."""
        d_kv = self._arch.d_kv
        rows_per_block = min(num_rows, max(d_kv, BLOCK_VALUES // num_columns))
        # A block also holds copies of its heads' queries and keys.
        heads_per_block = max(1, BLOCK_VALUES // (max(rows_per_block, d_kv) * max(num_columns, d_kv)))
        return _ranges(len(self.heads.distinct), heads_per_block), _ranges(num_rows, rows_per_block)

    def _by_head(self, rows: Floats) -> Floats:
        """[n, all heads * d_kv] -> [all heads, n, d_kv], as a view."""
        return rows.reshape(len(rows), -1, self._arch.d_kv).swapaxes(0, 1)


def _ranges(count: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]
