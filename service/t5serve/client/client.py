"""The client's methods, and how a long list is split into requests."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypedDict, Unpack

import httpx
import numpy as np
import orjson
from numpy.typing import ArrayLike
from rich.console import Console
from rich.progress import Progress

from t5serve.client.connection import Connection, ServerError
from t5serve.client.results import BiasResult, DecodeResult, EncodeResult, read_binary

Texts = str | Iterable[str]

# Requests of about this size keep a server's batches full, and cost little to send again.
REQUEST_BYTES = 65536


class SharedOptions(TypedDict, total=False):
    max_length: int
    truncate: bool
    output_attentions: bool
    output_position_bias: bool
    layers: Sequence[int]
    heads: Sequence[int]
    dtype: Literal["float32", "float16", "bfloat16"]


class EncodeOptions(SharedOptions, total=False):
    input_ids: Sequence[int] | Sequence[Sequence[int]]
    pooling: Literal["mean", "max", "first", "last", "model"]
    normalize: bool
    spans: Sequence[Sequence[int]] | Sequence[Sequence[Sequence[int]]]
    prompt: str
    prompt_name: str
    pad_to: int
    padding: Literal["masked", "attended", "zeroed"]
    output_qkv: bool
    output_hidden_states: bool | Sequence[int]
    head_mask: ArrayLike


class DecodeOptions(SharedOptions, total=False):
    target: Texts
    max_new_tokens: int


class Client:
    """Talks to a t5serve server in its binary form. Options are the fields of docs/api.md.

    A refusal raises `ServerError` with the server's message. 429, 503 and a lost connection are tried again, for up
    to `retry_seconds`. `timeout` limits the wait for one reply.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 600,
        retry_seconds: float = 120,
    ) -> None:
        headers = {"Accept": "application/x-safetensors"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        base_url = url if "://" in url else f"http://{url}"
        self._http = httpx.Client(base_url=base_url, headers=headers, timeout=httpx.Timeout(timeout, connect=10))
        self._connection = Connection(self._http, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def info(self) -> dict[str, Any]:
        return dict(self._connection.send("GET", "/info").json())

    def encode(
        self, texts: Texts | None = None, *, progress: bool = False, **options: Unpack[EncodeOptions]
    ) -> list[EncodeResult]:
        """One result for each text, in order, also for a single string."""
        return [EncodeResult._of(result) for result in self._post_all("/encode", texts, dict(options), progress)]

    def decode(self, texts: Texts, *, progress: bool = False, **options: Unpack[DecodeOptions]) -> list[DecodeResult]:
        """Score `target` for each text, or without it predict one."""
        return [DecodeResult._of(result) for result in self._post_all("/decode", texts, dict(options), progress)]

    def bias(
        self,
        query_length: int | None = None,
        key_length: int | None = None,
        *,
        stack: Literal["encoder", "decoder"] = "encoder",
        layers: Sequence[int] | None = None,
        heads: Sequence[int] | None = None,
    ) -> BiasResult:
        query = {
            "query_length": query_length,
            "key_length": key_length,
            "stack": stack,
            "layers": layers,
            "heads": heads,
        }
        given = {name: np.asarray(value).tolist() for name, value in query.items() if value is not None}
        fields, tensors = read_binary(self._connection.send("GET", "/bias", params=given).content)
        return BiasResult._of(fields | tensors)

    @cached_property
    def _limits(self) -> dict[str, int]:
        return dict(self.info()["limits"])

    def _post_all(
        self, route: str, texts: Texts | None, options: dict[str, Any], progress: bool
    ) -> list[dict[str, Any]]:
        columns = _take_columns(texts, options)
        sizes = [sum(len(_dump(cell)) + 1 for cell in row) for row in zip(*columns.values(), strict=True)]
        max_inputs, results = self._limits["max_inputs"], list[dict[str, Any]]()
        with Progress(console=Console(stderr=True), disable=not progress) as bar:
            task = bar.add_task(route, total=len(sizes))
            while (start := len(results)) < len(sizes):
                count = max(1, int(np.cumsum(sizes[start : start + max_inputs]).searchsorted(REQUEST_BYTES)))
                try:
                    results += self._post(route, options | {k: v[start : start + count] for k, v in columns.items()})
                except ServerError as error:
                    # Only the server can tell a reply's size, since only it has the tokenizer.
                    if count > 1 and (error.status == 413 or error.code in ("response_too_large", "too_many_inputs")):
                        max_inputs = count // 2
                    else:
                        error.args = (_renumber(str(error), start),)
                        raise
                bar.update(task, completed=len(results))
        return results

    def _post(self, route: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        headers = {"Content-Type": "application/json"}
        reply, tensors = read_binary(self._connection.send("POST", route, content=_dump(body), headers=headers).content)
        for name, tensor in tensors.items():
            index, _, field = name.partition(".")
            reply["results"][int(index)][field] = tensor
        return list(reply["results"])


def _take_columns(texts: Texts | None, options: dict[str, Any]) -> dict[str, list[Any]]:
    """Remove from `options` those that have an entry for each input, and return them as lists, with the texts."""
    given = {"text": texts} | {name: options.pop(name, None) for name in ("input_ids", "spans", "target")}
    ids: Any = given["input_ids"]
    if (texts is None) == (ids is None):
        raise ValueError("Give either texts or input_ids.")
    single = isinstance(texts, str) or (ids is not None and len(ids) > 0 and np.ndim(ids[0]) == 0)
    columns = {
        name: [value] if isinstance(value, str) or (single and name != "target") else list(value)
        for name, value in given.items()
        if value is not None
    }
    if len({len(column) for column in columns.values()}) > 1:
        counts = " and ".join(f"{len(column)} of {name}" for name, column in columns.items())
        raise ValueError(f"There must be one entry for each input, but there are {counts}.")
    return columns


def _dump(value: object) -> bytes:
    return orjson.dumps(value, default=lambda other: np.asarray(other).tolist())  # arrays, tensors, ranges


def _renumber(message: str, start: int) -> str:
    """The server counts inputs from the start of a request, and the caller from the start of the list."""
    return re.sub(
        r"\b([Ii]nput |Target |text\[)(\d+)", lambda found: f"{found[1]}{start + int(found[2])}", message, count=1
    )
