"""Decode: score a given target, or predict one greedily. Row i of every tensor is the step that predicts token i."""

import math
from abc import abstractmethod
from collections import defaultdict
from typing import Any

import numpy as np

from t5serve.engine.cost import FEWER_TEXTS, MemoryEstimate, Reserve
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.attention import FEWER_HEADS, TappedAttention
from t5serve.engine.outputs.tensors import Shapes, Tensors
from t5serve.engine.requests import DecodeRequest
from t5serve.engine.tasks.decode_plan import DecodePlan, DecodeSource, read_sources
from t5serve.engine.tasks.sequence import DecoderOptions, SequenceTask, StepTokens, decoding_of
from t5serve.engine.tasks.task import OUTPUTS, Step
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.decoder import DecoderOutput
from t5serve_client.errors import Remedy
from t5serve_client.results import DecodeResult

# A given target is scored in steps of this many tokens, each of which makes a row as long as the vocabulary.
SCORED_PER_STEP = 128


def plan_decode(
    model: LoadedBundle, request: DecodeRequest, reserve: Reserve | None
) -> tuple[list["DecodeTask"], MemoryEstimate]:
    """Tokenize and check a request. Nothing here runs the model."""
    plan = DecodePlan(model, request)
    sources, edit_bytes = read_sources(model, request, reserve)
    tasks: list[DecodeTask] = []
    if request.target is None and request.target_ids is None:
        max_new_tokens = plan.max_new_tokens()
        for index, source in enumerate(sources):
            tasks.append(GenerateTask(plan, index, source, max_new_tokens))
    else:
        targets = plan.read_targets(len(sources))
        if len(sources) == 1:
            sources *= len(targets)
        for index, target in enumerate(targets):
            tasks.append(ScoreTask(plan, index, sources[index], target))

    num_steps = sum(task.max_length for task in tasks)
    return tasks, MemoryEstimate(
        num_values=sum(task.num_values for task in tasks),
        dtype=request.dtype,
        inputs=[source.tokens for source in sources],
        num_target_tokens=num_steps,
        num_top_tokens=num_steps * (request.top_logprobs or 0),
        working_bytes=edit_bytes,
        remedies=_smaller_reply_remedies(request),
    )


def _smaller_reply_remedies(request: DecodeRequest) -> list[str | Remedy]:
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
    def __init__(self, plan: DecodePlan, index: int, source: DecodeSource, max_length: int, num_best: int) -> None:
        """`num_best` is how many of each step's likeliest tokens the task needs."""
        model = plan.model
        decoding = decoding_of(model)
        # Banned tokens are dropped from the best afterwards, so room is made for them.
        num_fetched = num_best and min(num_best + len(decoding.banned_ids), decoding.architecture.vocab_size)
        options = DecoderOptions(num_fetched, plan.taps, source.decoder_mask, source.cross_mask)
        super().__init__(model, index, source.text, max_length, options, source.edit_work)
        self._plan = plan
        self._source = source.tokens
        self.num_tokens = self.num_given = source.tokens.num_real
        self.num_pads = len(source.tokens.ids) - source.tokens.num_real
        self._num_best = max(0, num_fetched - len(decoding.banned_ids))
        self.target_ids: list[int] = []
        self._best_ids: list[Integers] = []
        self._tapped: dict[str, list[Floats]] = defaultdict(list)
        self._scores: Tensors | None = None  # with a row for each token, written step by step
        self._matrices: dict[str, Any] = {}

        num_scores = sum(map(math.prod, self._score_shapes().values()))
        self.num_values = num_scores + sum(map(math.prod, self._matrix_shapes(max_length).values()))
        self.values_per_token = num_scores // max_length
        self.work += model.work.host(num_scores) + self._matrix_work(max_length)

    @property
    def last_id(self) -> int:
        """What the decoder reads next."""
        return self.target_ids[-1] if self.target_ids else self.decoding.start_id

    @property
    def has_ended(self) -> bool:
        return bool(self.target_ids) and self.last_id in self.decoding.end_ids

    def with_candidates(self, ids: Integers, scored_ids: Integers) -> StepTokens:
        """A step that scores the request's candidates after the task's own ids."""
        candidates = self._plan.candidates
        if len(candidates):
            scored_ids = np.hstack([scored_ids, np.tile(candidates, (len(ids), 1))])
        return StepTokens(ids, scored_ids)

    @abstractmethod
    def chosen_tokens(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> tuple[Integers, Floats]:
        """The tokens that this step adds to the target, and their log-probabilities."""

    def record(self, output: DecoderOutput) -> None:
        request = self._plan.request
        best_ids, best_logprobs = self._without_banned(output.best_ids, output.best_scores)
        ids, logprobs = self.chosen_tokens(output.scores, best_ids, best_logprobs)
        rows = slice(len(self.target_ids), len(self.target_ids) + len(ids))
        self.target_ids += ids.tolist()
        self.num_tokens += len(ids)

        if self._scores is None:
            self._scores = Tensors(self._score_shapes(), request.dtype, self.index)
        self._scores.write("logprobs", logprobs, at=rows)
        if request.top_logprobs:
            self._best_ids.append(best_ids.copy())
            self._scores.write("top_logprobs", best_logprobs, at=rows)
        if request.candidates:
            self._scores.write("candidate_logprobs", output.scores[:, -len(request.candidates) :], at=rows)
        for tap, tapped_rows in output.activations.items():
            self._tapped[tap].append(tapped_rows.copy())

    def after_decoder(self, output: DecoderOutput) -> None:
        """Give the matrices a step of their own: they can take far longer than the token that ends the target."""
        super().after_decoder(output)
        if self.step is None and (work := self._matrix_work(len(self.target_ids))):
            self.step = Step(OUTPUTS, len(self.target_ids), work)

    def make_matrices(self) -> None:
        """Make the attention weights and the position bias, which need the whole target."""
        request = self._plan.request
        selection = self._plan.selection
        positions = np.arange(len(self.target_ids))
        tensors = Tensors(self._matrix_shapes(len(positions)), request.dtype, self.index)
        if request.output_attentions:
            activations = {tap: np.concatenate(self._tapped.pop(tap)) for tap in self._plan.taps}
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
        self._matrices = tensors.arrays
        self.step = None

    def result(self) -> DecodeResult:
        tokenizer = self._plan.tokenizer
        target_ids = np.array(self.target_ids)
        top_ids = None
        top_tokens = None
        if self._best_ids:
            best_ids = np.concatenate(self._best_ids)
            top_ids = best_ids.tolist()
            top_tokens = [tokenizer.names(row) for row in best_ids]
        assert self._scores is not None
        scores = {name: tensor[: len(target_ids)] for name, tensor in self._scores.arrays.items()}
        return DecodeResult(
            **vars(self.model.tokenizer.describe(self._source)),
            truncated=self._source.truncated_range is not None,
            target_tokens=tokenizer.names(target_ids),
            target_ids=self.target_ids,
            text=tokenizer.to_text(target_ids),
            finish_reason="stop" if self.has_ended else "length",
            top_ids=top_ids,
            top_tokens=top_tokens,
            **scores,
            **self._matrices,
        )

    def _without_banned(self, ids: Integers, logprobs: Floats) -> tuple[Integers, Floats]:
        if not self.decoding.banned_ids:
            return ids, logprobs
        is_banned = np.isin(ids, self.decoding.banned_ids)
        order = np.argsort(is_banned, axis=1, kind="stable")[:, : self._num_best]
        return np.take_along_axis(ids, order, axis=1), np.take_along_axis(logprobs, order, axis=1)

    def _score_shapes(self) -> Shapes:
        request = self._plan.request
        shapes: dict[str, tuple[int, ...]] = {"logprobs": (self.max_length,)}
        if request.top_logprobs:
            shapes["top_logprobs"] = (self.max_length, self._num_best)
        if request.candidates:
            shapes["candidate_logprobs"] = (self.max_length, len(request.candidates))
        return shapes

    def _matrix_shapes(self, length: int) -> Shapes:
        request = self._plan.request
        selection = self._plan.selection
        shapes: dict[str, tuple[int, ...]] = {}
        if request.output_attentions:
            shapes["attentions"] = (*selection.shape, length, length)
            shapes["cross_attentions"] = (*selection.shape, length, len(self._source.ids))
        if request.output_position_bias:
            shapes["position_bias"] = (*selection.bias_shape, length, length)
        return shapes

    def _matrix_work(self, length: int) -> float:
        num_values = sum(map(math.prod, self._matrix_shapes(length).values()))
        if self._plan.request.output_attentions:  # the keys are read, however few queries there are
            num_keys = length + len(self._source.ids)
            num_values += self._plan.selection.num_distinct * num_keys * self.decoding.architecture.d_kv
        return self.model.work.host(num_values)


class ScoreTask(DecodeTask):
    """Teacher forcing: the target is known, so many of its tokens are read in one step, under the causal mask."""

    def __init__(self, plan: DecodePlan, index: int, source: DecodeSource, target: Integers) -> None:
        super().__init__(plan, index, source, len(target), num_best=plan.request.top_logprobs or 0)
        self._target = target
        self.num_given += len(target)
        self.num_unknown += plan.tokenizer.count_unknown(target)

    def next_tokens(self) -> StepTokens | None:
        upcoming = self._upcoming()
        if len(upcoming) == 0:
            return None
        return self.with_candidates(ids=np.append(self.last_id, upcoming[:-1]), scored_ids=upcoming[:, None])

    def chosen_tokens(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> tuple[Integers, Floats]:
        return self._upcoming(), scores[:, 0]

    def _upcoming(self) -> Integers:
        return self._target[len(self.target_ids) :][:SCORED_PER_STEP]


class GenerateTask(DecodeTask):
    """Greedy decoding: each step reads the token that the step before found likeliest."""

    def __init__(self, plan: DecodePlan, index: int, source: DecodeSource, max_new_tokens: int) -> None:
        super().__init__(plan, index, source, max_new_tokens, num_best=plan.request.top_logprobs or 1)

    def next_tokens(self) -> StepTokens | None:
        if self.has_ended or len(self.target_ids) == self.max_length:
            return None
        return self.with_candidates(ids=np.array([self.last_id]), scored_ids=np.empty((1, 0), np.int64))

    def chosen_tokens(self, scores: Floats, best_ids: Integers, best_logprobs: Floats) -> tuple[Integers, Floats]:
        return best_ids[:, 0], best_logprobs[:, 0]
