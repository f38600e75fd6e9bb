"""Rerank: score how well each document answers a query, with a cross-encoder or as monoT5 does."""

from collections.abc import Iterator

import numpy as np
import tokenizers

from t5serve.engine.cost import Allowance
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.dtypes import Caster
from t5serve.engine.outputs.pooling import ACTIVATIONS, sigmoid
from t5serve.engine.requests import RerankRequest
from t5serve.engine.tasks.sequence import SequenceTask, Step, StepOptions
from t5serve.engine.tasks.task import Task
from t5serve.engine.text.reader import too_long
from t5serve.errors import Remedy, RequestError, brief
from t5serve.results import RerankResult
from t5serve.runtime.interface import Activations, DecoderOutput, EncoderInput, Floats, Integers


def plan_rerank(
    model: LoadedBundle, request: RerankRequest, method: MonoT5, allowance: Allowance
) -> list[Task[RerankResult]]:
    """Tokenize and check a request, and charge what it will cost. Nothing here runs the model."""
    allowance.limits.check_texts(request.texts, "texts", request.query, "query")
    if model.manifest.classifier is not None:
        planned = _plan_cross_encoder(model, request)
    elif model.manifest.decoding is not None and model.arch.positions == "relative":
        planned = _plan_mono_t5(model, request, method)
    else:
        cause = "This model cannot rerank: that needs a BERT cross-encoder, or a T5 with its decoder."
        raise RequestError("unsupported_output", cause, Remedy("for a T5, turn on", setting="decoder"))
    tasks = []
    for task in planned:
        allowance.take_labels(task.num_tokens, 0)
        tasks.append(task)
    return tasks


def _plan_cross_encoder(model: LoadedBundle, request: RerankRequest) -> Iterator[Task[RerankResult]]:
    assert model.manifest.classifier is not None
    max_length = min(model.reader.max_length, model.manifest.classifier.max_length or model.reader.max_length)
    for index, encoding in enumerate(model.tokenizer.split_pairs(request.query, request.texts)):
        ids = model.tokenizer.ids_of(encoding)
        document = np.flatnonzero(np.array(encoding.sequence_ids, object) == 1)
        kept = _kept_tokens(model, request, index, len(ids), document, max_length)
        type_ids = np.array(encoding.type_ids, np.int64)[kept]
        text = EncoderInput(ids[kept], len(kept), taps=(), mean_rows=slice(0, 1), token_type_ids=type_ids)
        yield CrossEncoderTask(model, index, text, request.raw_scores)


def _plan_mono_t5(model: LoadedBundle, request: RerankRequest, method: MonoT5) -> Iterator[Task[RerankResult]]:
    labels = _label_ids(model, method)
    before, after = method.around_document(request.query)
    for index, encoding in enumerate(model.tokenizer.split(request.texts, before, after)):
        ids = model.tokenizer.ids_of(encoding)
        document = _tokens_ending_in(encoding, len(before), len(before) + len(request.texts[index]))
        kept = _kept_tokens(model, request, index, len(ids), document, model.reader.max_length)
        yield MonoT5Task(model, index, EncoderInput(ids[kept], len(kept)), labels, request.raw_scores)


def _tokens_ending_in(encoding: tokenizers.Encoding, start: int, end: int) -> Integers:
    ends = np.array([token_end for _, token_end in encoding.offsets])
    return np.flatnonzero((start < ends) & (ends <= end))


def _label_ids(model: LoadedBundle, method: MonoT5) -> Integers:
    assert model.target_tokenizer is not None
    ids = [model.target_tokenizer.own_ids(label) for label in method.rerank_labels.split(",")]
    if any(len(label) != 1 for label in ids) or ids[0] == ids[1]:
        cause = f"The labels {brief(method.rerank_labels)} are not two different tokens of this model."
        raise RequestError("unsupported_output", cause, Remedy("change", setting="rerank_labels"))
    return np.concatenate(ids)


def _kept_tokens(
    model: LoadedBundle, request: RerankRequest, index: int, length: int, document: Integers, max_length: int
) -> Integers:
    """The positions that stay. Only the end of the document is ever cut, never the query or what follows."""
    num_others = length - len(document)
    num_kept = min(len(document), request.max_document_tokens or len(document))
    room = max_length - num_others
    if num_kept > room:
        longer_limit = model.reader.longer_limit(max_length)
        if room < 1:
            cause = f"The query leaves no room for a document: it takes {num_others} of {max_length} tokens."
            raise RequestError("input_too_long", cause, "shorten it", *longer_limit, param="query")
        if not model.reader.should_truncate(request.truncate):
            remedies = [Remedy('send "truncate": true', field="truncate"), Remedy("split the document"), *longer_limit]
            raise too_long(index, num_others + num_kept, max_length, remedies, "texts")
        num_kept = room
    return np.delete(np.arange(length), document[num_kept:])


def _checked(score: Floats, index: int) -> float:
    return float(Caster("float32", index).cast("score", score)[0])


class CrossEncoderTask(Task[RerankResult]):
    """The query and the document are read as one pair, and a small head turns its first row into a score."""

    def __init__(self, model: LoadedBundle, index: int, text: EncoderInput, raw: bool) -> None:
        super().__init__(text, model.work.encoder(len(text.ids)))
        assert model.manifest.classifier is not None
        self._pooler = model.pooler
        self._activation = "identity" if raw else model.manifest.classifier.activation
        self._index = index
        self._score = 0.0

    @property
    def num_tokens(self) -> int:
        return len(self.text.ids)

    def after_encoder(self, activations: Activations) -> None:
        logit = self._pooler.classify(activations["mean"])
        self._score = _checked(ACTIVATIONS[self._activation](logit), self._index)
        self.turn = None

    def result(self) -> RerankResult:
        return RerankResult(index=self._index, score=self._score)


class MonoT5Task(SequenceTask[RerankResult]):
    """The score is the first label's share of the two labels' probability, in the decoder's first step."""

    def __init__(self, model: LoadedBundle, index: int, text: EncoderInput, labels: Integers, raw: bool) -> None:
        super().__init__(model, text, 1, StepOptions())
        self._labels = labels
        self._raw = raw
        self._index = index
        self._score = 0.0

    @property
    def num_tokens(self) -> int:
        return len(self.text.ids)

    def next_step(self) -> Step | None:
        if self.position > 0:
            return None
        return Step(ids=np.array([self.decoding.start_id]), scored_ids=self._labels[None])

    def record(self, output: DecoderOutput) -> None:
        # A softmax over two values is the sigmoid of their difference.
        logit = output.scores[:, 0] - output.scores[:, 1]
        self._score = _checked(logit if self._raw else sigmoid(logit), self._index)

    def result(self) -> RerankResult:
        return RerankResult(index=self._index, score=self._score)
