"""The methods of `Model` and `Client`, written once so that either can replace the other."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Literal, Self, Unpack

import numpy as np
from rich.console import Console
from rich.progress import Progress

from t5serve.client.backend import Backend, Route
from t5serve.client.inputs import separate
from t5serve.client.options import DecodeOptions, EncodeOptions, Texts
from t5serve.client.stream import Stream
from t5serve.results import BiasResult, DecodeResult, EncodeResult, RerankResult


class Methods:
    """Options are the fields of docs/api.md. A refusal raises `Error`. Any thread may call any method."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()

    def info(self) -> dict[str, Any]:
        """The model's sizes and prompts, the device and the limits."""
        return self._backend.info()

    def encode(
        self, texts: Texts | None = None, *, progress: bool = False, **options: Unpack[EncodeOptions]
    ) -> list[EncodeResult]:
        """One result for each text, in order, also for a single string."""
        return list(self.iter_encode(texts, progress=progress, **options))

    def iter_encode(
        self, texts: Texts | None = None, *, progress: bool = False, **options: Unpack[EncodeOptions]
    ) -> Generator[EncodeResult, None, None]:
        """Yields one result for each text of any iterable, in order and in bounded memory.

        A refused text raises at its turn, after every earlier result has been yielded.
        """
        if (texts is None) == (options.get("input_ids") is None):
            raise ValueError("Give either texts or input_ids.")
        return self._results("encode", {"text": texts, **options}, progress)

    def decode(self, texts: Texts, *, progress: bool = False, **options: Unpack[DecodeOptions]) -> list[DecodeResult]:
        """Score `target` for each text, or without it predict one."""
        return list(self._results("decode", {"text": texts, **options}, progress))

    def rerank(
        self,
        query: str,
        texts: Texts,
        *,
        truncate: bool | None = None,
        raw_scores: bool = False,
        progress: bool = False,
    ) -> list[RerankResult]:
        """Each text's index and its score as an answer to the query, best first. Scores are 0 to 1, or raw logits."""
        arguments = {"query": query, "texts": texts, "truncate": truncate, "raw_scores": raw_scores}
        scores = self._results("rerank", arguments, progress)
        results = [RerankResult(index=index, score=score) for index, score in enumerate(scores)]
        return sorted(results, key=lambda result: -result.score)

    def bias(
        self,
        query_length: int | None = None,
        key_length: int | None = None,
        *,
        stack: Literal["encoder", "decoder"] = "encoder",
        layers: Sequence[int] | None = None,
        heads: Sequence[int] | None = None,
    ) -> BiasResult:
        """The buckets of relative positions, and each head's learned bias."""
        query = {
            "query_length": query_length,
            "key_length": key_length,
            "stack": stack,
            "layers": layers,
            "heads": heads,
        }
        given = {name: np.asarray(value).tolist() for name, value in query.items() if value is not None}
        return self._backend.bias(given)

    def _results(self, route: Route, arguments: Mapping[str, Any], progress: bool) -> Generator[Any, None, None]:
        options, inputs, count = separate(arguments)
        stream = Stream(self._backend.for_one_call(), route, options, inputs)
        with closing(stream.results()) as results, _progress_bar(route, count, progress) as advance:
            for result in results:
                advance()
                yield result


@contextmanager
def _progress_bar(title: str, total: int | None, is_shown: bool) -> Iterator[Callable[[], None]]:
    """Yields the function that counts one input."""
    if not is_shown:
        yield lambda: None
        return
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda: bar.advance(task)
        bar.update(task, total=bar.tasks[0].completed)
