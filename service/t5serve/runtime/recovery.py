"""After a failed run on a GPU, tell a full device and a lost one from a fault of the batch's own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from t5serve.errors import DeviceLost
from t5serve.runtime.graph import Graph
from t5serve.runtime.interface import (
    Activations,
    DecoderInput,
    DecoderOutput,
    DecoderRunner,
    EncoderInput,
    EncoderRunner,
    KVCache,
)

# onnxruntime has no class for this error. These are the words of its arena, of CUDA and of cuBLAS.
OUT_OF_MEMORY = ("BFCArena::AllocateRawInternal", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    return any(words in str(error) for words in OUT_OF_MEMORY)


@dataclass
class Recovery:
    graphs: Sequence[Graph]
    probe: Callable[[], None]  # raises unless the device gives the right numbers

    @contextmanager
    def watching(self) -> Iterator[None]:
        """An error passes on, once the device is ready for another try, or else becomes `DeviceLost`."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._free_memory()
            else:
                self._check_device()
            raise

    def _free_memory(self) -> None:
        """Each graph has an arena of its own, in which the other's runs find no room."""
        for graph in self.graphs:
            graph.shrink()

    def _check_device(self) -> None:
        """A fatal CUDA error has many spellings, but after any of them every run fails."""
        try:
            self.probe()
        except Exception as error:
            if not is_out_of_memory(error):
                raise DeviceLost(f"The GPU has failed: {error}") from error


@dataclass
class WatchedEncoder:
    encoder: EncoderRunner
    recovery: Recovery

    def run(self, texts: Sequence[EncoderInput]) -> list[Activations]:
        with self.recovery.watching():
            return self.encoder.run(texts)


@dataclass
class WatchedDecoder:
    decoder: DecoderRunner
    recovery: Recovery

    def open_cache(self, source_length: int, max_target_length: int) -> KVCache:
        """The queue tries a batch again, but not this."""
        with suppress(RuntimeError), self.recovery.watching():
            return self.decoder.open_cache(source_length, max_target_length)
        return self.decoder.open_cache(source_length, max_target_length)

    def run(self, sequences: Sequence[DecoderInput]) -> list[DecoderOutput]:
        with self.recovery.watching():
            return self.decoder.run(sequences)
