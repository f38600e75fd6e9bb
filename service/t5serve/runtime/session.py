"""Run a bundle's encoder and decoder in onnxruntime."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import onnxruntime

from t5serve.bundle.folder import DECODER_GRAPH, GRAPH, Bundle
from t5serve.runtime import device as devices
from t5serve.runtime.graph import CACHED, Floats, Integers, Text, make_inputs, past_input
from t5serve.runtime.provider import CUDA_PROVIDER, open_graph

# onnxruntime keeps the memory of its largest run. After a batch this many times the usual, it gives it back.
OUTSIZE = 4


class DecoderSession:
    def __init__(self, bundle: Bundle, device: str, threads: int) -> None:
        assert bundle.manifest.decoding
        self._arch = arch = bundle.manifest.decoding.architecture
        self._graph = open_graph(bundle.folder / DECODER_GRAPH, "fp32", device, threads)
        self._outputs = [output.name for output in self._graph.get_outputs()]
        nothing = np.empty((0, arch.num_heads * arch.d_kv), np.float32)
        self._no_past = {f"{kind}.{layer}": nothing for layer in range(arch.num_layers) for kind in CACHED}

    def run(self, ids: Integers, encoding: Floats, last: Mapping[str, Floats] | None) -> dict[str, Floats]:
        """Read the next m ids of one target. `last` is what the call before returned, or None at the start.

        Returns `logprobs` [m, vocabulary] and, for each layer, the m queries and all keys and values so far.
        """
        past = last or self._no_past
        inputs: dict[str, Floats | Integers] = {past_input(name): past[name] for name in self._no_past}
        inputs |= {"input_ids": ids, "encoding": encoding[:0] if last else encoding}
        if self._arch.num_positions:
            inputs["positions"] = len(past["keys.0"]) + np.arange(len(ids))
        return dict(zip(self._outputs, self._graph.run(self._outputs, inputs), strict=True))


class Runner(Protocol):
    """What the engine needs of a session."""

    provider: str
    tuning: devices.Tuning
    decoder: DecoderSession | None

    def run(self, texts: Sequence[Text], taps: Mapping[str, Integers]) -> dict[str, Floats]:
        """Encode a batch. Returns `encoding`, [T, d_model] with the texts end to end, and the tapped rows."""


class Session:
    def __init__(self, bundle: Bundle, device: str = "auto", threads: int | None = None) -> None:
        self.threads = threads or devices.usable_cpus()
        self._arch = bundle.manifest.architecture
        self._encoder = open_graph(bundle.folder / GRAPH, bundle.manifest.precision, device, self.threads)
        self.provider: str = self._encoder.get_providers()[0]
        self.tuning = devices.CUDA if self.provider == CUDA_PROVIDER else devices.CPU
        self.decoder = None
        if bundle.manifest.decoding:  # where the encoder is
            on = "cpu" if self.provider != CUDA_PROVIDER else device.replace("auto", "cuda")
            self.decoder = DecoderSession(bundle, on, self.threads)
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self, texts: Sequence[Text], taps: Mapping[str, Integers]) -> dict[str, Floats]:
        inputs = make_inputs(self._arch, self.tuning.tiling, texts, taps)
        outsize = len(inputs["input_ids"]) > OUTSIZE * self.tuning.max_batch_tokens
        names = ["encoding", *taps]  # only these are copied off the device
        return dict(zip(names, self._encoder.run(names, inputs, self._shrinking if outsize else None), strict=True))
