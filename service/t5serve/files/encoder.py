"""Encode one window of records, on a model in this process or on a server."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from t5serve.client.backend import Backend
from t5serve.client.inputs import Entries
from t5serve.client.stream import Stream
from t5serve.errors import Error
from t5serve.files.options import in_terms_of_flags
from t5serve.files.proteins import learn_spelling, residue_rows
from t5serve.files.records import Encoded, Finished, Item, Record, Reject
from t5serve.results import EncodeResult, Tensor


@dataclass(frozen=True)
class Setup:
    """The model, and the options with its defaults filled in: a restarted server may have others."""

    model: str
    fingerprint: str
    options: dict[str, Any]


class Encoder:
    def __init__(self, backend: Backend, options: dict[str, Any]) -> None:
        self._backend = backend.for_one_call()
        info = self._backend.info()
        max_length = options.get("pad_to", info["default_max_length"])
        self._options = {"truncate": info["truncate"], "max_length": max_length} | options
        model = f"{info['model']}, {info['precision']}"
        fingerprint = info.get("fingerprint", f"{model}, {info['revision']}")  # an older server has none
        self.setup = Setup(model, fingerprint, self._options)
        # A bad option raises here, before any output is touched.
        list(self._stream(self._options, [{"text": "A"}]).outcomes())

    def encode(self, window: list[Item]) -> Finished:
        records = {place: item for place, item in enumerate(window) if isinstance(item, Record)}
        outcomes: dict[int, Encoded | Reject] = {}
        for place, item in enumerate(window):
            if isinstance(item, Reject):
                outcomes[place] = item
        # Texts of one length share a batch with little padding.
        order = sorted(records, key=lambda place: len(records[place].text))
        stream = self._stream(self._options, [self._entries(records[place]) for place in order])
        num_tokens = 0
        with closing(stream.outcomes()) as results:
            for place, result in zip(order, results, strict=True):
                if isinstance(result, Error):
                    outcomes[place] = _reject(records[place], result)
                else:
                    outcomes[place] = self._pack(records[place], result)
                    num_tokens += sum(result.attention_mask or ()) or len(result.tokens)
        return Finished([outcomes[place] for place in range(len(window))], num_tokens)

    def _stream(self, options: dict[str, Any], inputs: list[Entries]) -> Stream:
        return Stream(self._backend, "encode", options, inputs)

    def _entries(self, record: Record) -> Entries:
        return {"text": record.text}

    def _pack(self, record: Record, result: EncodeResult) -> Encoded | Reject:
        return Encoded.pack(record.id, result.truncated, result.unknown_tokens, _tensors(result), self._dtype)

    @property
    def _dtype(self) -> str:
        return str(self._options.get("dtype", "float32"))


class ProteinEncoder(Encoder):
    """Pools over a span of the whole text, which leaves out the end token."""

    def __init__(self, backend: Backend, options: dict[str, Any]) -> None:
        super().__init__(backend, options)
        self._spelling = learn_spelling(self._try_spelling)
        self._max_residues = max(1, self._options["max_length"] - self._spelling.num_added_tokens)

    def _try_spelling(self, texts: list[str]) -> list[EncodeResult]:
        options = {name: value for name, value in self._options.items() if name in ("prompt", "prompt_name")}
        return list(self._stream(options, [{"text": text} for text in texts]).results())

    def _kept_residues(self, record: Record) -> str:
        """They are cut here, since the engine would refuse a span that it had cut."""
        if self._options["truncate"]:
            return record.text[: self._max_residues]
        return record.text

    def _entries(self, record: Record) -> Entries:
        text = self._spelling.spell(self._kept_residues(record))
        if "pooling" in self._options:
            return {"text": text, "spans": [(0, len(text))]}
        return {"text": text}

    def _pack(self, record: Record, result: EncodeResult) -> Encoded | Reject:
        rows = residue_rows(result)
        num_residues = len(self._kept_residues(record))
        if len(rows) != num_residues:
            return record.reject(f"has {num_residues} residues, which this model reads as {len(rows)} tokens.")
        tensors = _tensors(result)
        if "encoding" in tensors:
            tensors["encoding"] = tensors["encoding"][rows]
        if "span_embeddings" in tensors:
            [tensors["embedding"]] = tensors.pop("span_embeddings")
        truncated = num_residues < len(record.text)
        return Encoded.pack(record.id, truncated, result.unknown_tokens, tensors, self._dtype)


def _tensors(result: EncodeResult) -> dict[str, Tensor]:
    tensors = {name: value for name, value in vars(result).items() if isinstance(value, np.ndarray)}
    if result.attention_mask is not None:
        tensors["attention_mask"] = np.array(result.attention_mask, np.int32)
    return tensors


def _reject(record: Record, error: Error) -> Reject:
    """The reason names the record by its place in the file, as in "Line 250 has 900 tokens"."""
    message = in_terms_of_flags(str(error))
    name = f"Input {error.index} "
    if message.startswith(name):
        return record.reject(message.removeprefix(name))
    return record.reject(f"was refused. {message}")
