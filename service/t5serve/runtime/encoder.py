"""Run the encoder's graph on a batch of texts."""

from collections.abc import Sequence

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.graph import Graph
from t5serve.runtime.interface import Activations, Arrays, EncoderInput, Integers
from t5serve.runtime.layout import Attending, AttentionBias, Tiling, attention_inputs, pad_rows
from t5serve.runtime.packing import TapSelection, absolute_positions, row_ranges


class EncoderGraph:
    def __init__(self, graph: Graph, arch: Architecture, bias: AttentionBias, tiling: Tiling | None) -> None:
        """`tiling` is None with the native kernels."""
        self._graph = graph
        self._arch = arch
        self._bias = bias
        self._tiling = tiling

    def run(self, texts: Sequence[EncoderInput]) -> list[Activations]:
        rows = row_ranges([len(text.ids) for text in texts])
        selection = TapSelection(len(texts))
        averaged: dict[int, Integers] = {}
        for index, text in enumerate(texts):
            selection.add(index, text.taps, rows[index])
            if text.mean_rows is not None:
                averaged[index] = rows[index][text.mean_rows]

        inputs = self._token_inputs(texts) | self._attention_inputs(texts, rows) | selection.inputs()
        wanted = selection.taps
        if averaged:
            inputs |= _mean_inputs(list(averaged.values()))
            wanted.append("means")
        outputs = self._graph.run(wanted, inputs)

        results = selection.split(outputs)
        for place, index in enumerate(averaged):
            results[index]["mean"] = outputs["means"][place, 0]
        return results

    def _token_inputs(self, texts: Sequence[EncoderInput]) -> Arrays:
        inputs: Arrays = {"input_ids": np.concatenate([text.ids for text in texts])}
        if self._arch.num_positions:
            inputs["positions"] = np.concatenate([absolute_positions(self._arch, text.ids) for text in texts])
        if self._arch.num_segments:
            inputs["token_type_ids"] = np.concatenate([_segments(text) for text in texts])
        return inputs

    def _attention_inputs(self, texts: Sequence[EncoderInput], rows: Sequence[Integers]) -> Arrays:
        attending = []
        for text, own in zip(texts, rows, strict=True):
            attending.append(Attending(len(own), own[: text.num_keys], head_mask=text.head_mask))
        bias = self._bias
        if texts[0].bias_scale is not None:
            bias = bias.scaled(texts[0].bias_scale)
        return attention_inputs(attending, bias, self._tiling)


def _segments(text: EncoderInput) -> Integers:
    return np.zeros_like(text.ids) if text.token_type_ids is None else text.token_type_ids


def _mean_inputs(lists: Sequence[Integers]) -> Arrays:
    mean_rows = pad_rows(lists)
    weights = np.zeros((len(lists), 1, mean_rows.shape[1]), np.float32)
    for index, rows in enumerate(lists):
        weights[index, 0, : len(rows)] = 1 / len(rows)
    return {"mean_rows": mean_rows, "mean_weights": weights}
