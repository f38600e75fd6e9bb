"""Where a model runs, and what suits it there."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import onnxruntime

from t5serve.bundle.manifest import Precision
from t5serve.runtime.kernels import Kernels
from t5serve.runtime.layout import Tiling


@dataclass(frozen=True)
class Tuning:
    """The sizes of batches and caches that suit a device."""

    max_batch_tokens: int
    num_bulk_batches: int  # how many may run at once, beside one of small requests
    tiling: Tiling | None  # None with the native kernels, which need no padded batch
    cache_tokens: int | None = None  # what the KV cache holds; None if it grows in the host's memory

    @property
    def pads(self) -> bool:
        """Whether attention pads a batch to its longest text."""
        return self.tiling is not None


class Device(ABC):
    provider: str  # onnxruntime's name for it
    memory_device: tuple[str, int]  # onnxruntime's name for its memory
    arena: str
    threads: int
    tuning: Tuning
    kernels: Kernels | None = None
    copies_weights = False  # into memory of its own, so that the host need not keep them
    binding_lock: AbstractContextManager[object] = nullcontext()  # held from binding a run's inputs until it has ended

    @abstractmethod
    def arithmetic(self, precision: Precision) -> Precision:
        """The precision that the device computes in, for weights of the given one."""

    @abstractmethod
    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession: ...

    def recover(self, error: Exception) -> None:
        """After an error, make ready for another try, or raise `DeviceLost`."""
        return

    def shrinking_options(self) -> onnxruntime.RunOptions:
        """Options that make onnxruntime free its unused memory after the run."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", self.arena)
        return options
