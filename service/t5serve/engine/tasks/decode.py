"""Decode: score a given target, or predict one greedily. Row i of every tensor is the step that predicts token i."""

import math
from abc import abstractmethod
from collections import defaultdict
from typing import Any

import numpy as np

from t5serve.engine.cost import FEWER_TEXTS, LABEL_BYTES_PER_INPUT, Charge, Cost
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.attention import FEWER_HEADS, TappedAttention
from t5serve.engine.outputs.tensors import Shapes, Tensors
from t5serve.engine.requests import DecodeRequest
from t5serve.engine.tasks.decode_request import Source, WantedSteps, read_sources
from t5serve.engine.tasks.sequence import SequenceTask, Step, StepOptions, decoding_of
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.decoder import DecoderOutput
from t5serve_client.errors import Remedy
from t5serve_client.results import DecodeResult

# A given target is scored in steps of this many tokens, each of which makes a row as long as the vocabulary.
SCORED_PER_STEP = 128
LABEL_BYTES_PER_TARGET_TOKEN = 32


def plan_decode(model: LoadedBundle, request: DecodeRequest, charge: Charge | None) -> tuple[list["DecodeTask"], Cost]:
    """Tokenize and check a request. Nothing here runs the model."""
    wanted = WantedSteps(model, request)
    sources, edit_bytes = read_sources(model, request, charge)
    tasks: list[DecodeTask] = []
    if request.target is None and request.target_ids is None:
        max_new_tokens = wanted.max_new_tokens()
        for index, source in enumerate(sources):
            tasks.append(GenerateTask(wanted, index, source, max_new_tokens))
    else:
        targets = wanted.read_targets(len(sources))
        if len(sources) == 1:
            sources *= len(targets)
        for index, target in enumerate(targets):
            tasks.append(ScoreTask(wanted, index, sources[index], target))

    num_steps = sum(task.max_length for task in tasks)
    top_token_bytes = num_steps * (request.top_logprobs or 0) * LABEL_BYTES_PER_TARGET_TOKEN
    source_bytes = sum(LABEL_BYTES_PER_INPUT + model.tokenizer.described_bytes(source.tokens) for source in sources)
    return tasks, Cost(
        num_values=sum(task.num_values for task in tasks),
        dtype=request.dtype,
        top_token_bytes=top_token_bytes,
        label_bytes=source_bytes + num_steps * LABEL_BYTES_PER_TARGET_TOKEN + top_token_bytes,
        working_bytes=edit_bytes,
        remedies=_ways_to_less(request),
    )


def _ways_to_less(request: DecodeRequest) -> list[str | Remedy]:
    remedies: list[str | Remedy] = [FEWER_TEXTS]
    if request.target is None and request.target_ids is None:
        remedies.append("lower max_new_tokens")
    if request.top_logprobs:
        remedies.append("lower top_logprobs")
    if request.candidates:
        remedies.append("list fewer candidates")
    if request.output_attentions or request.output_position_bias:
        remedies.append(FEWER_HEADS)
    return remedies


class DecodeTask(SequenceTask[DecodeResult]):
    def __init__(self, wanted: WantedSteps, index: int, source: Source, max_length: int, num_best: int) -> None:
        """`num_best` is how many of each step's likeliest tokens the task needs."""
        model = wanted.model
        decoding = decoding_of(model)
        # Banned tokens are dropped from the best afterwards, so room is made for them.
        num_fetched = num_best and min(num_best + len(decoding.banned_ids), decoding.architecture.vocab_size)
        options = StepOptions(num_fetched, wanted.taps, source.decoder_mask, source.cross_mask)
        super().__init__(model, index, source.text, max_length, options, source.edit_work)
        self._wanted = wanted
        self._source = source.tokens
        self.num_tokens = self.num_given = source.tokens.num_real
        self.num_pads = len(source.tokens.ids) - source.tokens.num_real
        self._num_best = max(0, num_fetched - len(decoding.banned_ids))
        self.target_ids: list[int] = []
        self.logprobs: list[float] = []
        self._best_ids: list[Integers] = []
        self._best_logprobs: list[Floats] = []
        self._candidate_logprobs: list[Floats] = []
        self._tapped: dict[str, list[Floats]] = defaultdict(list)
        self._tensors: dict[str, Any] = {}
        self.num_values = sum(map(math.prod, self._shapes(max_length).values()))
        self.work += model.work.host(self.num_values)

    @property
    def last_id(self) -> int:
        """What the decoder reads next."""
        return self.target_ids[-1] if self.target_ids else self.decoding.start_id

    @property
    def has_ended(self) -> bool:
        return bool(self.target_ids) and self.last_id in self.decoding.end_ids

    def step_of(self, ids: Integers, scored_ids: Integers) -> Step:
        """The candidates are scored after the task's own ids."""
        candidates = self._wanted.candidates
        if len(candidates):
            scored_ids = np.hstack([scored_ids, np.tile(candidates, (len(ids), 1))])
        return Step(ids, scored_ids)

    @abstractmethod
    def extend_target(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> None:
        """Append this step's tokens to `target_ids`, and their log-probabilities to `logprobs`."""

    def record(self, output: DecoderOutput) -> None:
        best_ids, best_logprobs = self._without_banned(output.best_ids, output.best_scores)
        self.extend_target(output.scores, best_ids, best_logprobs)
        self.num_tokens += len(output.scores)
        if self._wanted.request.top_logprobs:
            self._best_ids.append(best_ids.copy())
            self._best_logprobs.append(best_logprobs.copy())
        if num_candidates := len(self._wanted.candidates):
            self._candidate_logprobs.append(output.scores[:, -num_candidates:].copy())
        for tap, rows in output.activations.items():
            self._tapped[tap].append(rows.copy())
        if self.next_step() is None:
            self._make_tensors()

    def result(self) -> DecodeResult:
        tokenizer = self._wanted.tokenizer
        target_ids = np.array(self.target_ids)
        top_ids = None
        top_tokens = None
        if self._best_ids:
            best_ids = np.concatenate(self._best_ids)
            top_ids = best_ids.tolist()
            top_tokens = [tokenizer.names(row) for row in best_ids]
        return DecodeResult(
            **vars(self.model.tokenizer.describe(self._source)),
            truncated=self._source.cut_off is not None,
            target_tokens=tokenizer.names(target_ids),
            target_ids=self.target_ids,
            text=tokenizer.to_text(target_ids),
            finish_reason="stop" if self.has_ended else "length",
            top_ids=top_ids,
            top_tokens=top_tokens,
            **self._tensors,
        )

    def _without_banned(self, ids: Integers, logprobs: Floats) -> tuple[Integers, Floats]:
        if not self.decoding.banned_ids:
            return ids, logprobs
        is_banned = np.isin(ids, self.decoding.banned_ids)
        order = np.argsort(is_banned, axis=1, kind="stable")[:, : self._num_best]
        return np.take_along_axis(ids, order, axis=1), np.take_along_axis(logprobs, order, axis=1)

    def _shapes(self, num_steps: int) -> Shapes:
        request = self._wanted.request
        selection = self._wanted.selection
        shapes: dict[str, tuple[int, ...]] = {"logprobs": (num_steps,)}
        if request.top_logprobs:
            shapes["top_logprobs"] = (num_steps, self._num_best)
        if request.candidates:
            shapes["candidate_logprobs"] = (num_steps, len(request.candidates))
        if request.output_attentions:
            shapes["attentions"] = (*selection.shape, num_steps, num_steps)
            shapes["cross_attentions"] = (*selection.shape, num_steps, len(self._source.ids))
        if request.output_position_bias:
            shapes["position_bias"] = (*selection.bias_shape, num_steps, num_steps)
        return shapes

    def _make_tensors(self) -> None:
        request = self._wanted.request
        selection = self._wanted.selection
        positions = np.arange(len(self.target_ids))
        tensors = Tensors(self._shapes(len(positions)), request.dtype, self.index)
        tensors.write("logprobs", np.array(self.logprobs, np.float32))
        if request.top_logprobs:
            tensors.write("top_logprobs", np.concatenate(self._best_logprobs))
        if request.candidates:
            tensors.write("candidate_logprobs", np.concatenate(self._candidate_logprobs))
        if request.output_attentions:
            activations = {tap: np.concatenate(self._tapped.pop(tap)) for tap in self._wanted.taps}
            mask = self._source.mask
            if mask is not None:  # the decoder has keys only for the visible tokens
                rows = np.maximum(mask.cumsum() - 1, 0)
                activations |= {tap: keys[rows] for tap, keys in activations.items() if tap.startswith("cross_keys")}
            masked = TappedAttention(activations, causal=True, head_mask=self.options.head_mask)
            cross = TappedAttention(activations, cross=True, key_mask=mask, head_mask=self.options.cross_head_mask)
            selection.write_attentions(tensors, "attentions", masked, positions)
            selection.write_attentions(tensors, "cross_attentions", cross, positions)
        if request.output_position_bias:
            selection.write_position_bias(tensors, len(positions), positions)
        self._tensors = tensors.arrays


class ScoreTask(DecodeTask):
    """Teacher forcing: the target is known, so many of its tokens are read in one step, under the causal mask."""

    def __init__(self, wanted: WantedSteps, index: int, source: Source, target: Integers) -> None:
        super().__init__(wanted, index, source, len(target), num_best=wanted.request.top_logprobs or 0)
        self._target = target
        self.num_given += len(target)
        self.num_unknown += wanted.tokenizer.count_unknown(target)

    def next_step(self) -> Step | None:
        upcoming = self._upcoming()
        if len(upcoming) == 0:
            return None
        return self.step_of(ids=np.append(self.last_id, upcoming[:-1]), scored_ids=upcoming[:, None])

    def extend_target(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> None:
        self.target_ids += self._upcoming().tolist()
        self.logprobs += scores[:, 0].tolist()

    def _upcoming(self) -> Integers:
        return self._target[len(self.target_ids) :][:SCORED_PER_STEP]


class GenerateTask(DecodeTask):
    """Greedy decoding: each step reads the token that the step before found likeliest."""

    def __init__(self, wanted: WantedSteps, index: int, source: Source, max_new_tokens: int) -> None:
        super().__init__(wanted, index, source, max_new_tokens, num_best=wanted.request.top_logprobs or 1)

    def next_step(self) -> Step | None:
        if self.has_ended or len(self.target_ids) == self.max_length:
            return None
        return self.step_of(ids=np.array([self.last_id]), scored_ids=np.empty((1, 0), np.int64))

    def extend_target(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> None:
        self.target_ids.append(int(best_ids[0, 0]))
        self.logprobs.append(float(best_logprobs[0, 0]))
