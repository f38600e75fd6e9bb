"""Encode records, a chunk at a time, on a model in this process or on a server."""

import time
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from t5serve.files.chunks import ChunkSize, Records
from t5serve.files.options import explain_with_flags
from t5serve.files.proteins import detect_residue_format, residue_rows
from t5serve.files.records import Chunk, ChunkResult, ModelOutput
from t5serve.files.results import EncodeConfig
from t5serve_client.errors import Error
from t5serve_client.methods import Methods
from t5serve_client.results import EncodeResult, tensors_of

PROMPT_OPTIONS = ("prompt", "prompt_name")

# For each text, its output or an error. An error is the rest of a sentence about the record.
Outputs = dict[str, ModelOutput | str]


class Encoder:
    def __init__(self, model: Methods, options: dict[str, Any]) -> None:
        self._model = model
        info = model.info()
        max_length = options.get("pad_to") or options.get("window") or info["default_max_length"]
        self._options = {"truncate": info["truncate"], "max_length": max_length} | options
        name = f"{info['model']}, {info['precision']}"
        migrated_from = tuple(info["migrated_from"])
        self.config = EncodeConfig(name, info["bundle_fingerprint"], self._options, migrated_from=migrated_from)
        self.chunk_size = ChunkSize()
        # The client would warn of <unk> tokens for every chunk. The job warns once, in its own terms.
        warnings.filterwarnings("ignore", ".*<unk>")
        # A bad option raises here, before any output is touched.
        list(model.iter_encode(["A"], return_errors=True, **self._options))

    def encode(self, records: Records) -> Iterator[ChunkResult]:
        while chunk := self.chunk_size.take(records):
            start = time.perf_counter()
            result = self.encode_chunk(chunk)
            self.chunk_size = self.chunk_size.adjusted(result, time.perf_counter() - start)
            yield result

    def encode_chunk(self, chunk: Chunk) -> ChunkResult:
        """Equal texts are encoded once. Sorting by length lets a batch have little padding."""
        texts = dict.fromkeys(record.text for record in chunk.values())
        outputs = self._encode_texts(sorted(texts, key=len))
        encoded, rejects = [], {}
        for position, record in chunk.items():
            output = outputs[record.text]
            if isinstance(output, str):
                rejects[position] = record.reject(output)
            else:
                encoded.append((record, output))
        return ChunkResult(encoded, rejects)

    def _encode_texts(self, texts: list[str]) -> Outputs:
        """Texts that do not fit in memory go again in halves. That makes them fit, or finds the one at fault."""
        with suppress(MemoryError):
            return self._call_model(texts)
        if len(texts) == 1:
            return {texts[0]: "has outputs that do not fit in memory. Ask for fewer, or cut the text."}
        middle = len(texts) // 2
        return self._encode_texts(texts[:middle]) | self._encode_texts(texts[middle:])

    def _call_model(self, texts: list[str]) -> Outputs:
        outputs: Outputs = {}
        with closing(self._model.iter_encode(**self._arguments(texts), return_errors=True)) as results:
            for text, result in zip(texts, results, strict=True):
                outputs[text] = explain_with_flags(result) if isinstance(result, Error) else self._output(text, result)
        return outputs

    def _arguments(self, texts: list[str]) -> dict[str, Any]:
        return self._options | {"texts": texts}

    def _output(self, text: str, result: EncodeResult) -> ModelOutput | str:
        return self._to_output(result)

    def _to_output(self, result: EncodeResult) -> ModelOutput:
        tensors = tensors_of(result)
        if self._options.get("dtype") == "bfloat16":  # the client has widened it to float32
            tensors = {name: (tensor.view(np.uint32) >> 16).astype(np.uint16) for name, tensor in tensors.items()}
        for name in ("attention_mask", "window_offsets"):
            if (integers := getattr(result, name)) is not None:
                tensors[name] = np.array(integers, np.int32)
        num_pads = (result.attention_mask or []).count(0)
        return ModelOutput(result.truncated, result.unknown_tokens, tensors, len(result.input_ids), num_pads)


class ProteinEncoder(Encoder):
    """Encodes each residue as one token. It pools over a span of the whole text, which leaves out the end token."""

    def __init__(self, model: Methods, options: dict[str, Any]) -> None:
        super().__init__(model, options)
        self._format = detect_residue_format(lambda texts: model.encode(texts, prompt=""))
        self._given_prompt = {name: options[name] for name in PROMPT_OPTIONS if name in options}
        [one_residue] = model.encode("A", **self._prompt_options("A"))
        num_added_tokens = len(one_residue.tokens) - 1  # the end token, and any prompt or start token
        self._max_residues = max(1, self._options["max_length"] - num_added_tokens)
        alphabet = "protein and 3Di" if self._format.reads_structures else "protein"
        self.config = replace(self.config, options=self._options | {"alphabet": alphabet})

    def _prompt_options(self, residues: str) -> dict[str, Any]:
        prompt = self._format.prompt(residues)
        if self._given_prompt or prompt is None:
            return self._given_prompt
        return {"prompt": prompt}

    def _encode_texts(self, texts: list[str]) -> Outputs:
        """Group the sequences by their prompts, since one call has one prompt."""
        outputs: Outputs = {}
        by_prompt: dict[str | None, list[str]] = {}
        for residues in texts:
            if error := self._format.find_error(residues):
                outputs[residues] = error
            else:
                by_prompt.setdefault(self._format.prompt(residues), []).append(residues)
        for group in by_prompt.values():
            outputs |= super()._encode_texts(group)
        return outputs

    def _truncate(self, residues: str) -> str:
        """The job truncates a sequence itself, since the engine would refuse a span that it had truncated."""
        if self._options["truncate"] and "window" not in self._options:
            return residues[: self._max_residues]
        return residues

    def _arguments(self, texts: list[str]) -> dict[str, Any]:
        formatted = [self._format.apply(self._truncate(residues)) for residues in texts]
        arguments = super()._arguments(formatted) | self._prompt_options(texts[0])
        if "pooling" in self._options and "window" not in self._options:
            arguments["spans"] = [[(0, len(text))] for text in formatted]
        return arguments

    def _output(self, text: str, result: EncodeResult) -> ModelOutput | str:
        rows = residue_rows(result)
        num_residues = len(self._truncate(text))
        if len(rows) != num_residues:
            return f"has {num_residues} residues, which this model reads as {len(rows)} tokens."
        output = self._to_output(result)
        tensors = output.tensors
        if "encoding" in tensors:
            tensors["encoding"] = tensors["encoding"][rows]
        if "window_offsets" in tensors:  # from the formatted text's characters to residues
            ends = np.array(result.offsets)[rows, 1]
            tensors["window_offsets"] = ends.searchsorted(tensors["window_offsets"], "right").astype(np.int32)
        if "span_embeddings" in tensors:
            [tensors["embedding"]] = tensors.pop("span_embeddings")
        return replace(output, truncated=num_residues < len(text))
