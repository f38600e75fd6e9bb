"""What the engine hands to a model's two stacks, and gets back, in every format of bundle.

A tap is an inner tensor that a text asks to have returned, such as `keys.3`. `hidden_states.i` is the input of
layer i, and `encoding` is the encoder's output.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]  # a graph's inputs or outputs, by name
Activations = dict[str, Floats]  # by tap, a row for each token

ENCODER_TAPS = ("queries", "keys", "values", "hidden_states")
DECODER_TAPS = ("queries", "keys", "cross_queries", "cross_keys")


@dataclass(frozen=True)
class EncoderInput:
    ids: Integers
    num_keys: int  # only the first so many tokens can be attended to
    taps: Collection[str] = ("encoding",)
    mean_rows: slice | None = None  # rows of the encoding to average on the device, returned as `mean`
    token_type_ids: Integers | None = None
    head_mask: Floats | None = None  # [layers, heads]
    bias_scale: Floats | None = None  # [layers, heads]; the same for all texts of a batch


class EncoderRunner(Protocol):
    def run(self, texts: Sequence[EncoderInput]) -> list[Activations]: ...


class KVCache(Protocol):
    """One sequence's keys and values: those of its source, and those of its target so far."""

    def release(self) -> None: ...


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


@dataclass(frozen=True)
class DecoderOutput:
    scores: Floats  # shaped like scored_ids
    best_ids: Integers  # [m, num_best], the likeliest first
    best_scores: Floats
    activations: Activations


class DecoderRunner(Protocol):
    def open_cache(self, source_length: int, max_target_length: int) -> KVCache: ...

    def run(self, sequences: Sequence[DecoderInput]) -> list[DecoderOutput]: ...
