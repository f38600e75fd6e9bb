"""Run the encoder's graph on a batch of texts."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Activations, Arrays, Floats, Integers, Rows
from t5serve.runtime.bias import AttentionBias, BiasTables
from t5serve.runtime.edits import BatchWrites, SiteEdit
from t5serve.runtime.graph import Graph
from t5serve.runtime.layout import SequenceLayout, Tiling, attention_inputs, pad_rows
from t5serve.runtime.packing import TapSelection, absolute_positions, count_leading_equals, live_rows_input, row_ranges

ENCODER_TAPS = ("queries", "keys", "values", "hidden_states", "head_outputs", "ffn_activations")
# The native kernel multiplies only a basis of a text's last pads: see kernels/pad_basis.h. Fewer would gain nothing.
MIN_BASIS_PADS = 48


@dataclass(frozen=True)
class EncoderInput:
    ids: Integers
    taps: Collection[str] = ("encoding",)
    mean_rows: Rows | None = None  # rows of the encoding to average on the device, returned as `mean`
    token_type_ids: Integers | None = None
    head_mask: Floats | None = None  # [layers, heads]
    bias_scale: Floats | None = None  # [layers, heads]; the same for all texts of a batch
    bias_override: BiasTables | None = None  # likewise
    edits: Sequence[SiteEdit] = ()
    key_positions: Integers | None = None  # the tokens that can be attended to, in order; None is all
    tap_rows: Integers | None = None  # the token that each row of a tap is taken from; None is each in turn
    pad_basis: bool = True  # the export's check turns this off, to compare


@dataclass(frozen=True)
class EntryPoint:
    """Where a text joins its batch."""

    layer: int = 0
    leader: int | None = None  # the text whose residual stream it copies there


class EncoderGraph:
    def __init__(self, graph: Graph, arch: Architecture, bias: BiasTables | None, tiling: Tiling | None) -> None:
        """`tiling` is None with the native kernels."""
        self._graph = graph
        self._arch = arch
        self._bias = AttentionBias.from_tables(bias, arch)
        self._tiling = tiling

    def run(self, texts: Sequence[EncoderInput]) -> list[Activations]:
        order: Sequence[int] = range(len(texts))
        inputs: Arrays = {}
        has_edits = any(map(attrgetter("edits"), texts))
        if has_edits:
            order, inputs = self._lay_out_edits(texts)

        # Pack the texts end to end, and note which rows each one attends to, and which it returns.
        packed = []
        layouts = []
        selection = TapSelection(len(texts))
        averaged: dict[int, Integers] = {}
        pad_ranges = []
        num_rows = 0
        for index in order:
            text = texts[index]
            packed.append(text)
            rows = np.arange(num_rows, num_rows + len(text.ids))
            num_rows += len(rows)
            key_rows = rows if text.key_positions is None else rows[text.key_positions]
            layout = SequenceLayout(len(rows), key_rows, head_mask=text.head_mask, key_positions=text.key_positions)
            layouts.append(layout)
            selection.add(index, text.taps, rows if text.tap_rows is None else rows[text.tap_rows])
            if text.pad_basis and len(rows) > MIN_BASIS_PADS:
                num_pads = count_leading_equals(text.ids[::-1])
                if num_pads >= MIN_BASIS_PADS:
                    pad_ranges.append((num_rows - num_pads, num_rows))
            if text.mean_rows is not None:
                averaged[index] = rows[text.mean_rows]

        bias = self._bias
        if texts[0].bias_override is not None:
            bias = AttentionBias.from_tables(texts[0].bias_override, self._arch)
        if texts[0].bias_scale is not None:
            bias = bias.scaled(texts[0].bias_scale)
        inputs |= attention_inputs(layouts, bias, self._tiling)
        inputs |= self._token_inputs(packed)
        inputs |= selection.inputs()
        output_names = list(selection.rows)
        mean_rows = list(averaged.values())
        inputs["read_rows"] = np.arange(num_rows)
        if 0 < sum(map(len, mean_rows)) < num_rows and not (output_names or has_edits or pad_ranges):
            # A cross-encoder reads one row of each text, and the last layer need compute no other.
            inputs["read_rows"] = np.concatenate(mean_rows)
            mean_rows = row_ranges(list(map(len, mean_rows)))
        if pad_ranges:
            inputs["pad_ranges"] = np.array(pad_ranges)
        if mean_rows:
            inputs |= _mean_inputs(mean_rows)
            output_names.append("means")

        outputs = self._graph.run(output_names, inputs)

        results = selection.split(outputs)
        for row, index in enumerate(averaged):
            results[index]["mean"] = outputs["means"][row, 0]
        return results

    def _lay_out_edits(self, texts: Sequence[EncoderInput]) -> tuple[list[int], Arrays]:
        """The order in which to pack the texts, and the inputs that edit them."""
        # Only the native kernels can skip rows. They skip the last ones, so the texts go in the order of joining.
        entry_points = [EntryPoint()] * len(texts) if self._tiling else _share_layers(texts, self._arch.num_layers)
        order = sorted(range(len(texts)), key=lambda index: entry_points[index].layer)
        rows = dict(zip(order, row_ranges([len(texts[index].ids) for index in order]), strict=True))

        writes = BatchWrites(self._arch.d_model)
        num_live_rows = np.zeros((self._arch.num_layers, 1), np.int64)
        for index, (text, entry) in enumerate(zip(texts, entry_points, strict=True)):
            copies = {} if entry.leader is None else {f"hidden_states.{entry.layer}": rows[entry.leader]}
            writes.add(rows[index], text.edits, copies)
            num_live_rows[entry.layer :] += len(text.ids)
        return order, writes.inputs() | {live_rows_input(layer): count for layer, count in enumerate(num_live_rows)}

    def _token_inputs(self, texts: Sequence[EncoderInput]) -> Arrays:
        inputs: Arrays = {"input_ids": np.concatenate([text.ids for text in texts])}
        if self._arch.num_positions:
            inputs["positions"] = np.concatenate([absolute_positions(self._arch, text.ids) for text in texts])
        if self._arch.num_segments:
            inputs["token_type_ids"] = np.concatenate([_segments(text) for text in texts])
        return inputs


def _share_layers(texts: Sequence[EncoderInput], num_layers: int) -> list[EntryPoint]:
    """Choose each text's entry point. Copies are alike up to their first edits, so one runs those layers for all.

    That halves the work of a sweep that patches each layer in turn.
    """
    own_layers = []  # the first in which each text is edited or tapped
    copies: dict[Hashable, list[int]] = {}
    for index, text in enumerate(texts):
        names = [*text.taps, *(edit.site for edit in text.edits)]
        layers = [int(name.partition(".")[2]) for name in names if name != "encoding"]
        own_layers.append(min(layers, default=num_layers - 1))
        arrays = (text.ids, text.token_type_ids, text.head_mask, text.key_positions)
        key = tuple(None if array is None else array.tobytes() for array in arrays)
        copies.setdefault(key, []).append(index)

    entry_points = [EntryPoint()] * len(texts)
    for indices in copies.values():
        leader = max(indices, key=own_layers.__getitem__)
        for index in indices:
            if index != leader and own_layers[index] > 0:
                entry_points[index] = EntryPoint(own_layers[index], leader)
    return entry_points


def _segments(text: EncoderInput) -> Integers:
    return np.zeros_like(text.ids) if text.token_type_ids is None else text.token_type_ids


def _mean_inputs(lists: Sequence[Integers]) -> Arrays:
    mean_rows = pad_rows(lists)
    weights = np.zeros((len(lists), 1, mean_rows.shape[1]), np.float32)
    for index, rows in enumerate(lists):
        weights[index, 0, : len(rows)] = 1 / len(rows)
    return {"mean_rows": mean_rows, "mean_weights": weights}
