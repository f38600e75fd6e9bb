"""Run a bundle's encoder in onnxruntime."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import onnxruntime

from t5serve.runtime import device as devices
from t5serve.runtime.bundle import GRAPH, Bundle
from t5serve.runtime.graph import Floats, Integers, Text, make_inputs
from t5serve.runtime.provider import CUDA_PROVIDER, open_graph

# onnxruntime keeps the memory of its largest run. After a batch this many times the usual, it gives it back.
OUTSIZE = 4


class Runner(Protocol):
    """What the engine needs of a session."""

    provider: str
    tuning: devices.Tuning

    def run(self, texts: Sequence[Text], taps: Mapping[str, Integers]) -> dict[str, Floats]:
        """Encode a batch. Returns `encoding`, [T, d_model] with the texts end to end, and the tapped rows."""


class Session:
    def __init__(self, bundle: Bundle, device: str = "auto", threads: int | None = None) -> None:
        self.threads = threads or devices.usable_cpus()
        self._arch = bundle.manifest.architecture
        self._encoder = open_graph(bundle.folder / GRAPH, bundle.manifest.precision, device, self.threads)
        self.provider: str = self._encoder.get_providers()[0]
        self.tuning = devices.CUDA if self.provider == CUDA_PROVIDER else devices.CPU
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self, texts: Sequence[Text], taps: Mapping[str, Integers]) -> dict[str, Floats]:
        inputs = make_inputs(self._arch, self.tuning.tiling, texts, taps)
        outsize = len(inputs["input_ids"]) > OUTSIZE * self.tuning.max_batch_tokens
        names = ["encoding", *taps]  # only these are copied off the device
        return dict(zip(names, self._encoder.run(names, inputs, self._shrinking if outsize else None), strict=True))
