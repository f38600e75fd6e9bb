"""One graph, loaded into onnxruntime."""

from typing import Any

import onnxruntime

from t5serve.runtime.interface import Floats

# onnxruntime keeps the memory of its largest run. After one of more tokens than this, it gives it back.
OUTSIZE_TOKENS = 3072


class Graph:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self.provider: str = session.get_providers()[0]
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self, outputs: list[str], inputs: dict[str, Any], num_tokens: int) -> dict[str, Floats]:
        options = self._shrinking if num_tokens > OUTSIZE_TOKENS else None
        return dict(zip(outputs, self._session.run(outputs, inputs, options), strict=True))
