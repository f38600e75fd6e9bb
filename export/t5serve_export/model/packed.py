"""The steps that know how a batch is laid out.

All tokens of a batch are packed end to end into one list of rows, so the matrix multiplications see no padding.
The server makes the index tensors that say which rows belong together: see its runtime/layout.py.
`fx.wrap` keeps the tracer from looking inside a function, so each becomes one step of the graph.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, fx

from t5serve.runtime.packing import edit_input, tap_input
from t5serve_export.model.attention import attend, position_bias

Inputs = Mapping[str, Tensor]  # the graph's, by name


class AttentionInputs(NamedTuple):
    """Which queries attend to which keys, and with what bias. All layers share these."""

    query_starts: Tensor  # [texts + 1], the row of each text's first query
    first_positions: Tensor  # [texts], where that query stands among the text's keys
    num_keys: Tensor  # [texts]
    key_rows: Tensor  # [texts, most keys]; a token that a mask hides is not among them
    key_positions: Tensor  # [texts or 1, 1, most keys]
    bias_tables: Tensor  # [layers, heads, buckets]; for no bias, one bucket of 0
    bucket_lookup: Tensor  # a decoder sends all later keys to a bucket of -inf: that is its causal mask
    head_mask: Tensor  # [layers, texts, heads]

    @classmethod
    def read(cls, inputs: Inputs, prefix: str = "") -> Self:
        return cls(*[inputs[prefix + name] for name in cls._fields])


@fx.wrap
def attend_packed(
    queries: Tensor, keys: Tensor, values: Tensor, inputs: AttentionInputs, *, layer: int, num_heads: int, scale: float
) -> Tensor:
    """`attend` for each text. Queries, keys, values and the result are [rows, heads * d_kv]."""

    def by_head(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 1, (num_heads, -1)).transpose(0, 1)[None]  # [1, heads, rows, d_kv]

    contexts = []
    for text, key_rows in enumerate(inputs.key_rows):
        own_queries = queries[inputs.query_starts[text] : inputs.query_starts[text + 1]]
        query_positions = inputs.first_positions[text] + torch.arange(len(own_queries))
        [key_positions] = inputs.key_positions[text % len(inputs.key_positions)]
        context = attend(
            by_head(own_queries),
            by_head(keys[key_rows]),
            by_head(values[key_rows]),
            bias=position_bias(inputs.bias_tables[layer], inputs.bucket_lookup, query_positions, key_positions),
            key_mask=torch.arange(len(key_rows))[None] < inputs.num_keys[text],
            head_mask=inputs.head_mask[layer, text][None],
            scale=scale,
        )
        contexts.append(context[0].transpose(0, 1).flatten(1))
    return torch.cat(contexts)


@fx.wrap
def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor[rows]


class Edits(NamedTuple):
    """What a batch writes to one site: row * scale + shift. A scale of 0 sets a value, and a scale of 1 adds to it."""

    edited_rows: Tensor  # [edits]
    source_rows: Tensor  # [edits]: the same rows, but for a text that joins the batch here, as a copy of another
    choices: Tensor  # [edits], rows of the next two: one steering vector serves any number of tokens
    scales: Tensor  # [any number, width]
    shifts: Tensor  # [any number, width]


@fx.wrap
def edit_and_take_rows(tensor: Tensor, edits: Edits, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor, edited in place, and the given rows of it."""
    edited = tensor[edits.source_rows] * edits.scales[edits.choices] + edits.shifts[edits.choices]
    tensor[edits.edited_rows] = edited
    return tensor, tensor[rows]


@fx.wrap
def write_rows(cache: Tensor, rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Put two tensors, end to end, into the given rows of a cache, in place. rows: [count, 1]."""
    cache[rows[:, 0]] = torch.cat([first, second])
    return cache


@fx.wrap
def average_rows(tensor: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Weighted means of rows. rows: [means, longest]. weights: [means, 1, longest]. Returns [means, 1, width]."""
    return weights @ tensor[rows]


class Taps:
    """Collects the inner tensors that a request may ask for, such as `keys.3`.

    onnxruntime runs every node of a graph, so a tap that nobody wants is given an empty list of rows.
    """

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.outputs: dict[str, Tensor] = {}

    def record(self, name: str, tensor: Tensor) -> None:
        self.outputs[name] = take_rows(tensor, self._inputs[tap_input(name)])

    def site(self, name: str, tensor: Tensor) -> Tensor:
        """A site is a tap that a request may also write to. The model goes on with the edited tensor."""
        edits = Edits(*[self._inputs[edit_input(name, field)] for field in Edits._fields])
        results = edit_and_take_rows(tensor, edits, self._inputs[tap_input(name)])
        self.outputs[name] = results[1]
        edited: Tensor = results[0]
        return edited
