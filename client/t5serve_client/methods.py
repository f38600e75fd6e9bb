"""The methods of `Model` and `Client`, written once so that either can replace the other."""

import warnings
from abc import abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal, overload

import numpy as np
from typing_extensions import Self, Unpack

from t5serve_client.backend import Backend, Route
from t5serve_client.errors import Error, brief
from t5serve_client.inputs import InvalidValue, split_arguments, to_plain
from t5serve_client.options import DecodeOptions, EncodeOptions, Texts
from t5serve_client.results import BiasResult, DecodeResult, EncodeResult, RerankResult, TokenizeResult, tensors_of
from t5serve_client.stream import Stream

# Above this share of <unk> tokens, the model is unlikely to be reading the inputs at all.
SUSPICIOUS_UNKNOWN_SHARE = 0.1
UNREADABLE = (
    "{:.0%} of these texts' tokens are <unk>, so the model cannot read them, and different texts may get the same "
    "result. Does it know their language? A protein needs capitals, and a space between its residues."
)


class Methods(Backend):
    """The interface of `Model` and `Client`. Options are the fields of docs/api.md. Any thread may call any method."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Frees the model or the connections."""

    @abstractmethod
    def info(self) -> dict[str, Any]:
        """The model's sizes and prompts, the device and the limits."""

    def encode(
        self, texts: Texts | None = None, *, progress: bool = False, **options: Unpack[EncodeOptions]
    ) -> list[EncodeResult]:
        """Encode the texts. The list has one result for each, in order, also for a single string."""
        _check_source(texts, options)
        return list(self._results("encode", {"text": texts, **options}, progress))

    @overload
    def iter_encode(
        self,
        texts: Texts | None = None,
        *,
        return_errors: Literal[False] = False,
        progress: bool = False,
        **options: Unpack[EncodeOptions],
    ) -> Generator[EncodeResult, None, None]: ...

    @overload
    def iter_encode(
        self,
        texts: Texts | None = None,
        *,
        return_errors: bool,
        progress: bool = False,
        **options: Unpack[EncodeOptions],
    ) -> Generator[EncodeResult | Error, None, None]: ...

    def iter_encode(
        self,
        texts: Texts | None = None,
        *,
        return_errors: bool = False,
        progress: bool = False,
        **options: Unpack[EncodeOptions],
    ) -> Generator[EncodeResult | Error, None, None]:
        """Yields one result for each text of any iterable, in order and in bounded memory.

        A text that is refused or fails raises at its turn. With `return_errors`, its `Error` is yielded instead, and
        the iteration goes on. An error that is about no one text, such as a bad option, always raises.
        """
        _check_source(texts, options)
        return self._results("encode", {"text": texts, **options}, progress, return_errors)

    def decode(
        self, texts: Texts | None = None, *, progress: bool = False, **options: Unpack[DecodeOptions]
    ) -> list[DecodeResult]:
        """Score `target` for each text, or several for one text. Without it, predict one."""
        _check_source(texts, options)
        return list(self._results("decode", {"text": texts, **options}, progress))

    def rerank(
        self,
        query: str,
        texts: Texts,
        *,
        truncate: bool | None = None,
        window: int | None = None,
        overlap: int | None = None,
        raw_scores: bool = False,
        progress: bool = False,
    ) -> list[RerankResult]:
        """Each text's index and its score as an answer to the query, best first. Scores are 0 to 1, or raw logits."""
        options = {"truncate": truncate, "window": window, "overlap": overlap, "raw_scores": raw_scores}
        scores = list(self._results("rerank", {"query": query, "texts": texts, **options}, progress))
        results = [RerankResult(index=index, score=score) for index, score in enumerate(scores)]
        return sorted(results, key=lambda result: -result.score)

    def tokenize(self, texts: Texts) -> list[TokenizeResult]:
        """Split each text into the model's tokens, with no prompt and no limit in tokens."""
        return list(self._results("tokenize", {"text": texts}, progress=False))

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
        query: dict[str, Any] = {"stack": str(stack)}
        try:
            for name, length in (("query_length", query_length), ("key_length", key_length)):
                if length is not None:
                    query[name] = _whole_number(name, to_plain(name, length))
            for name, indices in (("layers", layers), ("heads", heads)):
                if indices is not None:
                    query[name] = _whole_numbers(name, to_plain(name, indices))
        except InvalidValue as invalid:
            raise self._invalid_value(str(invalid), invalid.name) from None
        return self._bias(query)

    def _results(
        self, route: Route, arguments: Mapping[str, Any], progress: bool, return_errors: bool = False
    ) -> Generator[Any, None, None]:
        try:
            options, inputs, count = split_arguments(arguments)
            stream = Stream(self, route, options, inputs, count=count)
        except InvalidValue as invalid:
            raise self._invalid_value(str(invalid), invalid.name) from None
        with ExitStack() as stack:
            outcomes: Iterable[Any] = stack.enter_context(closing(stream.outcomes()))
            if progress:
                from tqdm.auto import tqdm  # it takes a while to find out whether this is a notebook

                outcomes = stack.enter_context(tqdm(outcomes, desc=route, total=count))
            may_warn = route != "tokenize"
            for outcome in outcomes:
                if isinstance(outcome, Error):
                    if not return_errors:
                        raise outcome
                    yield outcome
                    continue
                if may_warn and stream.unknown_share > SUSPICIOUS_UNKNOWN_SHARE:
                    may_warn = False
                    warnings.warn(UNREADABLE.format(stream.unknown_share), stacklevel=3)
                yield _widen_bfloat16(outcome) if options.get("dtype") == "bfloat16" else outcome

    @abstractmethod
    def _bias(self, query: dict[str, Any]) -> BiasResult: ...


def _check_source(texts: Texts | None, options: Mapping[str, Any]) -> None:
    if "text" in options:
        raise TypeError("There is no option text. Give the texts as the first argument.")
    if (texts is None) == (options.get("input_ids") is None):
        raise ValueError("Give either texts or input_ids.")


def _whole_number(name: str, value: Any) -> int:
    """Convert a value to an int. The server cannot check its type, since a URL's query has none."""
    if type(value) not in (int, float) or value != int(value):
        raise InvalidValue(name, f"holds {brief(value)}, which is not a whole number.")
    return int(value)


def _whole_numbers(name: str, values: Any) -> list[int]:
    if not isinstance(values, list):
        return [_whole_number(name, values)]
    if not values:
        raise InvalidValue(name, "is empty. Leave it out to select all.")
    return [_whole_number(name, value) for value in values]


def _widen_bfloat16(result: Any) -> Any:
    """Turn a result's bfloat16 bits into float32, whose upper half they are. numpy has no bfloat16."""
    widened = {name: (bits.astype(np.uint32) << 16).view(np.float32) for name, bits in tensors_of(result).items()}
    return replace(result, **widened)
