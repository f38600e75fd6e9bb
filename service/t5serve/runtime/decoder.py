"""Run the decoder's graph: one step of many sequences, each at a position of its own."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Activations, Arrays, Floats, Integers
from t5serve.runtime.bias import AttentionBias, BiasTables
from t5serve.runtime.graph import Graph
from t5serve.runtime.kv_cache import CachePool, KVCache, Slab
from t5serve.runtime.layout import SequenceLayout, Tiling, attention_inputs
from t5serve.runtime.packing import TapSelection, row_ranges

DECODER_TAPS = ("queries", "keys", "cross_queries", "cross_keys")
# Stock attention copies each sequence's keys out of the cache, padded to the longest. This bounds that copy.
MAX_PADDED_KEYS = 2**15


@dataclass(frozen=True)
class DecoderInput:
    """The next m tokens of one sequence. Running the same input again does no harm."""

    cache: KVCache
    position: int  # how many tokens the cache holds already
    ids: Integers  # [m]
    encoding: Floats | None  # the source's, in the first step only
    scored_ids: Integers  # [m, any number]: the next tokens whose log-probabilities are wanted
    num_best: int = 0
    taps: Collection[str] = ()  # `cross_keys.i` has the source's rows, in the first step only
    head_mask: Floats | None = None
    cross_head_mask: Floats | None = None
    only_differences: bool = False  # only differences between its scores are read, so they need no softmax


@dataclass(frozen=True)
class DecoderOutput:
    scores: Floats  # shaped like scored_ids
    best_ids: Integers  # [m, num_best], the likeliest first
    best_scores: Floats
    activations: Activations


class DecoderGraph:
    def __init__(self, graph: Graph, arch: Architecture, bias: BiasTables | None, tiling: Tiling | None) -> None:
        """Wrap a loaded decoder. `tiling` is None with the native kernels."""
        self._graph = graph
        self._arch = arch
        self._causal_bias = AttentionBias.from_tables(bias, arch).causal()
        self._no_bias = AttentionBias.from_tables(None, arch)
        self._tiling = tiling
        self._pool = CachePool(arch, graph.allocate)

    def reserve_cache(self, num_tokens: int) -> None:
        self._pool.reserve(num_tokens)

    def open_cache(self, source_length: int, max_target_length: int) -> KVCache:
        return self._pool.allocate(source_length, max_target_length)

    def run(self, sequences: Sequence[DecoderInput]) -> list[DecoderOutput]:
        outputs: dict[int, DecoderOutput] = {}
        for slab, indices in self._groups(sequences):
            outputs.update(zip(indices, self._step(slab, [sequences[index] for index in indices]), strict=True))
        return [outputs[index] for index in range(len(sequences))]

    def _groups(self, sequences: Sequence[DecoderInput]) -> Iterator[tuple[Slab, list[int]]]:
        """Group the sequences that can share a run of the graph. Usually that is all of them."""
        by_slab: dict[Slab, list[int]] = {}
        most_keys = 1
        for index, sequence in enumerate(sequences):
            cache = sequence.cache
            by_slab.setdefault(cache.slab, []).append(index)
            most_keys = max(most_keys, len(cache.source), sequence.position + len(sequence.ids))
        group_size = max(1, MAX_PADDED_KEYS // most_keys) if self._tiling else len(sequences)
        for slab, indices in by_slab.items():
            for start in range(0, len(indices), group_size):
                yield slab, indices[start : start + group_size]

    def _step(self, slab: Slab, sequences: Sequence[DecoderInput]) -> list[DecoderOutput]:
        rows = row_ranges([len(sequence.ids) for sequence in sequences])
        selection = _select_taps(sequences, rows)
        inputs = self._token_inputs(sequences) | self._attention_inputs(sequences) | selection.inputs()
        inputs |= _logprob_inputs(sequences)
        outputs = self._graph.run(["scores", "best_ids", "best_scores", *selection.rows], inputs, slab.tensors)

        results = []
        start = 0
        for sequence, activations in zip(sequences, selection.split(outputs), strict=True):
            own = slice(start, start + len(sequence.ids))
            scores = outputs["scores"][own, : sequence.scored_ids.shape[1]]
            best_ids = outputs["best_ids"][own, : sequence.num_best]
            best_scores = outputs["best_scores"][own, : sequence.num_best]
            results.append(DecoderOutput(scores, best_ids, best_scores, activations))
            start = own.stop
        return results

    def _token_inputs(self, sequences: Sequence[DecoderInput]) -> Arrays:
        """The new tokens and sources, and the rows of the cache that their keys and values go to."""
        encodings = [np.empty((0, self._arch.d_model), np.float32)]
        target_rows = []
        source_rows = []
        for sequence in sequences:
            cache = sequence.cache
            target_rows.append(cache.target[sequence.position : sequence.position + len(sequence.ids)])
            if sequence.encoding is not None:
                encodings.append(sequence.encoding)
                source_rows.append(cache.source)
        inputs: Arrays = {
            "input_ids": np.concatenate([sequence.ids for sequence in sequences]),
            "source_encoding": np.concatenate(encodings),
            "written_rows": np.concatenate(target_rows + source_rows)[:, None],
        }
        if self._arch.num_positions:
            positions = [sequence.position + np.arange(len(sequence.ids)) for sequence in sequences]
            inputs["positions"] = np.concatenate(positions)
        return inputs

    def _attention_inputs(self, sequences: Sequence[DecoderInput]) -> Arrays:
        on_target = []
        on_source = []
        for sequence in sequences:
            cache = sequence.cache
            num_new = len(sequence.ids)
            target_rows = cache.target[: sequence.position + num_new]
            on_target.append(SequenceLayout(num_new, target_rows, sequence.position, sequence.head_mask))
            on_source.append(SequenceLayout(num_new, cache.source, head_mask=sequence.cross_head_mask))
        inputs = attention_inputs(on_target, self._causal_bias, self._tiling)
        for name, array in attention_inputs(on_source, self._no_bias, self._tiling).items():
            inputs[f"cross_{name}"] = array
        return inputs


def _select_taps(sequences: Sequence[DecoderInput], rows: Sequence[Integers]) -> TapSelection:
    selection = TapSelection(len(sequences))
    source_start = 0
    for index, sequence in enumerate(sequences):
        source_length = 0 if sequence.encoding is None else len(sequence.encoding)
        for tap in sequence.taps:
            if tap.startswith("cross_keys"):
                selection.add(index, [tap], source_start + np.arange(source_length))
            else:
                selection.add(index, [tap], rows[index])
        source_start += source_length
    return selection


def _logprob_inputs(sequences: Sequence[DecoderInput]) -> Arrays:
    """The inputs that select log-probabilities. Every token gets as many as any sequence wants, and at least one."""
    num_tokens = sum(len(sequence.ids) for sequence in sequences)
    most_scored = max(1, *(sequence.scored_ids.shape[1] for sequence in sequences))
    scored_ids = np.zeros((num_tokens, most_scored), np.int64)
    start = 0
    for sequence in sequences:
        num_rows, num_scored = sequence.scored_ids.shape
        scored_ids[start : start + num_rows, :num_scored] = sequence.scored_ids
        start += num_rows
    num_best = max(1, *(sequence.num_best for sequence in sequences))
    inputs: Arrays = {"scored_ids": scored_ids, "num_best": np.array([num_best], np.int64)}
    if all(sequence.only_differences for sequence in sequences):
        inputs["read_columns"] = np.unique(scored_ids)  # the rest of the vocabulary needs no logits
    return inputs
