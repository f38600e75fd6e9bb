"""Rerank: score how well each document answers a query, with a cross-encoder or as monoT5 does."""

import numpy as np

from t5serve.engine.cost import ARRAY_BYTES_PER_TOKEN, MemoryEstimate, Reserve
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.pooling import sigmoid
from t5serve.engine.requests import RerankRequest
from t5serve.engine.reranker import label_ids
from t5serve.engine.tasks.sequence import DecoderOptions, SequenceTask, StepTokens
from t5serve.engine.tasks.task import Task
from t5serve.engine.text.pairs import DocumentSplitter, Pair, as_pairs, in_template
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Activations, Floats, Integers
from t5serve.runtime.decoder import DecoderOutput
from t5serve.runtime.encoder import EncoderInput
from t5serve_client.results import RerankResult


def plan_rerank(
    model: LoadedBundle, request: RerankRequest, reserve: Reserve | None
) -> tuple[list[Task[RerankResult]], MemoryEstimate]:
    """Tokenize and check a request. The results will be in the documents' order, not yet by score."""
    model.limits.check_texts(request.texts, "texts", request.query, "query")
    is_cross_encoder = model.manifest.reranker == "cross-encoder"
    pairs = as_pairs(model, request) if is_cross_encoder else in_template(model, request)
    labels = None if is_cross_encoder else np.array(label_ids(model))
    splitter = DocumentSplitter(model, request)
    tasks: list[Task[RerankResult]] = []
    for index, pair in enumerate(pairs):
        best = BestScore(index, request.raw_scores)
        parts = splitter.parts(index, pair)
        given_ids = pair.ids_read(parts, with_query=index == 0)
        for window, positions in enumerate(parts):
            if reserve is not None:
                reserve(len(positions) * ARRAY_BYTES_PER_TOKEN)
            task: Task[RerankResult]
            if labels is None:
                task = CrossEncoderTask(model, pair, positions, best)
            else:
                task = MonoT5Task(model, pair.ids[positions], labels, best)
            task.gives_result = window == 0
            task.num_given = len(given_ids) if window == 0 else 0
            task.num_unknown = model.tokenizer.count_unknown(given_ids) if window == 0 else 0
            tasks.append(task)
    return tasks, MemoryEstimate()


class BestScore:
    """Collects the logits of a document's windows, from any worker. The best gives the document's score."""

    def __init__(self, index: int, raw: bool) -> None:
        self.index = index
        self._raw = raw
        self._logits: list[Floats] = []

    def add(self, logit: Floats) -> None:
        if not np.isfinite(logit).all():
            raise RequestError("inference_failed", "made the model give a score that is not finite.", index=self.index)
        self._logits.append(logit)

    def result(self) -> RerankResult:
        logit = np.max(self._logits, axis=0)
        [score] = logit if self._raw else sigmoid(logit)
        return RerankResult(index=self.index, score=float(score))


class CrossEncoderTask(Task[RerankResult]):
    """Encodes a query and a document as one pair. A small head turns its first row into a logit."""

    def __init__(self, model: LoadedBundle, pair: Pair, positions: Integers, best: BestScore) -> None:
        assert pair.type_ids is not None
        ids, type_ids = pair.ids[positions], pair.type_ids[positions]
        text = EncoderInput(ids, taps=(), mean_rows=slice(0, 1), token_type_ids=type_ids)
        super().__init__(best.index, text, len(ids), model.work.encoder(len(ids)))
        self._pooler = model.poolers["model"]
        self._best = best

    def after_encoder(self, activations: Activations) -> None:
        self._best.add(self._pooler.classify(activations["mean"]))
        self.step = None

    def result(self) -> RerankResult:
        return self._best.result()


class MonoT5Task(SequenceTask[RerankResult]):
    """Scores a document by the first label's share of the two labels' probability, in the decoder's first step."""

    def __init__(self, model: LoadedBundle, ids: Integers, labels: Integers, best: BestScore) -> None:
        super().__init__(model, best.index, EncoderInput(ids), 1, DecoderOptions(only_differences=True))
        self._labels = labels
        self._best = best

    def next_tokens(self) -> StepTokens | None:
        if self.position > 0:
            return None
        return StepTokens(ids=np.array([self.decoding.start_id]), scored_ids=self._labels[None])

    def record(self, output: DecoderOutput) -> None:
        # A softmax over two values is the sigmoid of their difference.
        self._best.add(output.scores[:, 0] - output.scores[:, 1])

    def result(self) -> RerankResult:
        return self._best.result()
