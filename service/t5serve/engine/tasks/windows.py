"""Encode long texts in windows: a task for each window, and one result for each text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5serve.engine.cost import ARRAY_BYTES_PER_TOKEN, FEWER_TEXTS, MemoryEstimate, Reserve
from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.outputs.plan import EncodePlan, InputText
from t5serve.engine.outputs.pooling import normalize
from t5serve.engine.outputs.tensors import Tensors
from t5serve.engine.outputs.vectors import embedding
from t5serve.engine.requests import EncodeRequest, as_list
from t5serve.engine.tasks.encode import EncodeTask, find_repeats
from t5serve.engine.tasks.interventions import read_head_masks
from t5serve.engine.text.tokenizer import Tokens
from t5serve.engine.text.windows import Window, WindowSplitter, options_against_windows
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Floats
from t5serve_client.errors import Remedy
from t5serve_client.results import EncodeResult


def plan_windows(
    model: LoadedBundle, request: EncodeRequest, reserve: Reserve | None
) -> tuple[list["WindowTask"], MemoryEstimate]:
    """Tokenize and check a request that has `window`. Nothing here runs the model."""
    if others := options_against_windows(request):
        cause = f"{others[0]} cannot go with window, which splits a text and gives one pooled vector for each part."
        raise RequestError("invalid_value", cause, "leave out one of them", param=others[0])
    # Each window is pooled as a text would be. Its vector is normalized and narrowed only after the mean is taken.
    as_texts = request.model_copy(update={"normalize": False, "dtype": "float32"})
    plan = EncodePlan(model, as_texts, [embedding])
    head_masks = read_head_masks(request.head_mask, model.arch, len(as_list(request.text or "")), "head_mask")
    splitter = WindowSplitter(request.overlap or 0, model.limits, "text")

    tasks = []
    inputs: list[Tokens] = []
    memory = MemoryEstimate(dtype=request.dtype, inputs=inputs, remedies=[FEWER_TEXTS, Remedy("raise {}", "window")])
    for index, (tokens, windows) in enumerate(model.reader.read_windows(request, plan.prompt, splitter)):
        whole = WindowedText(model, request, index, tokens, windows)
        if reserve is not None:
            reserve((len(tokens.ids) + int(whole.lengths.sum())) * ARRAY_BYTES_PER_TOKEN)
        for window_index, window in enumerate(windows):
            ids = tokens.ids[window.positions]
            tasks.append(WindowTask(plan, InputText(index, Tokens(ids), None, head_masks[index]), whole, window_index))
        memory.num_values += sum(map(math.prod, whole.shapes.values()))
        inputs.append(tokens)
        memory.working_bytes += 4 * math.prod(whole.shapes["window_embeddings"])
    find_repeats(tasks)
    return tasks, memory


class WindowedText:
    """Collects the vectors of one text's windows. Workers may add theirs at once, since each has a row of its own."""

    def __init__(
        self, model: LoadedBundle, request: EncodeRequest, index: int, tokens: Tokens, windows: Sequence[Window]
    ) -> None:
        self._tokenizer = model.tokenizer
        self._request = request
        self._offsets = [_characters_of(window, tokens) for window in windows]
        self.tokens = tokens
        self.lengths = np.array([len(window.positions) for window in windows], np.float32)
        width = model.poolers[request.pooling or "model"].width
        self.shapes = {"embedding": (width,), "window_embeddings": (len(windows), width)}
        self._vectors = np.zeros((len(windows), width), np.float32)
        self._tensors = Tensors(self.shapes, request.dtype, index)

    def add(self, window_index: int, vector: Floats) -> None:
        self._vectors[window_index] = vector
        self._write("window_embeddings", vector, at=window_index)

    def result(self) -> EncodeResult:
        """Average the windows. That cannot fail: a mean is no larger than the vectors, and those were checked."""
        self._write("embedding", (self.lengths / self.lengths.sum()) @ self._vectors)
        described = self._tokenizer.describe(self.tokens)
        return EncodeResult(**vars(described), truncated=False, window_offsets=self._offsets, **self._tensors.arrays)

    def _write(self, name: str, vector: Floats, at: object = ...) -> None:
        self._tensors.write(name, normalize(vector) if self._request.normalize else vector, at)


def _characters_of(window: Window, tokens: Tokens) -> list[int]:
    assert tokens.offsets is not None
    offsets = tokens.offsets[window.own]
    if len(offsets) == 0:
        return [0, 0]
    return [int(offsets[0, 0]), int(offsets[-1, 1])]


class WindowTask(EncodeTask):
    """Encodes one window. A text's first window also gives its result, and counts its unknown tokens."""

    def __init__(self, plan: EncodePlan, window: InputText, whole: WindowedText, window_index: int) -> None:
        super().__init__(plan, window)
        self._whole = whole
        self._window_index = window_index
        self.gives_result = window_index == 0
        self.num_given = whole.tokens.num_given if window_index == 0 else 0
        self.num_unknown = plan.model.tokenizer.count_unknown(whole.tokens.ids) if window_index == 0 else 0

    def finish(self, tensors: dict[str, Any]) -> None:
        self._whole.add(self._window_index, tensors["embedding"])
        self.step = None

    def result(self) -> EncodeResult:
        return self._whole.result()
