"""The decoder's KV cache, which stays on the device and is written in place.

The pool is made of slabs, which have a row for each token. A sequence takes all the rows that it may need from one
slab, wherever they are free, and attention is told which they are. So sequences join and leave without anything being
moved. On a GPU the pool is one slab, which is reserved at load. On a CPU it grows and shrinks with the load.
"""

import threading
from collections.abc import Callable

import numpy as np
from onnxruntime import OrtValue

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Integers
from t5serve.runtime.packing import tap_names

# A growing pool's first slab and its largest, in values. Only a sequence that needs more gets a larger one.
FIRST_SLAB_VALUES = 2**22
SLAB_VALUES = 2**28


class Slab:
    def __init__(self, tensors: dict[str, OrtValue], num_rows: int) -> None:
        self.tensors = tensors  # [rows, heads * d_kv], for the keys and the values of each layer
        self.is_free = np.ones(num_rows, bool)

    def __len__(self) -> int:
        return len(self.is_free)


class KVCache:
    """One sequence's rows: those of its source's keys and values, and those of its target's."""

    def __init__(self, pool: "CachePool", slab: Slab, source: Integers, target: Integers) -> None:
        self._pool = pool
        self.slab = slab
        self.source = source
        self.target = target

    def release(self) -> None:
        self._pool.free(self)


class CachePool:
    def __init__(self, arch: Architecture, allocate_tensor: Callable[[int, int], OrtValue]) -> None:
        self._names = tap_names(("keys", "values"), arch.num_layers)
        self._width = arch.attention_width
        values_per_row = len(self._names) * self._width
        self._max_slab_rows = min(2**16, SLAB_VALUES // values_per_row)
        self._first_slab_rows = min(self._max_slab_rows, FIRST_SLAB_VALUES // values_per_row)
        self._allocate_tensor = allocate_tensor
        self._slabs: list[Slab] = []
        self._is_fixed = False
        self._lock = threading.Lock()

    def reserve(self, num_rows: int) -> None:
        """Allocate the whole pool now. From here on it neither grows nor shrinks."""
        self._add_slab(num_rows)
        self._is_fixed = True

    def allocate(self, source_length: int, target_length: int) -> KVCache:
        num_rows = source_length + target_length
        with self._lock:
            slab = self._slab_with_room(num_rows)
            rows = np.flatnonzero(slab.is_free)[:num_rows].copy()
            slab.is_free[rows] = False
        return KVCache(self, slab, rows[:source_length], rows[source_length:])

    def free(self, cache: KVCache) -> None:
        """Take a sequence's rows back, and drop the empty slabs, but for the largest of a usual size."""
        with self._lock:
            cache.slab.is_free[cache.source] = True
            cache.slab.is_free[cache.target] = True
            if self._is_fixed:
                return
            usual = [slab for slab in self._slabs if len(slab) <= self._max_slab_rows]
            kept = max(usual, key=len, default=None)
            self._slabs = [slab for slab in self._slabs if slab is kept or not slab.is_free.all()]

    def _slab_with_room(self, num_rows: int) -> Slab:
        """Each slab takes a run of the graph, so sequences gather in the largest, and a new one is larger still."""
        for slab in sorted(self._slabs, key=len, reverse=True):
            if np.count_nonzero(slab.is_free) >= num_rows:
                return slab
        if self._is_fixed:
            raise MemoryError(f"The KV cache has no room for {num_rows} more tokens.")
        grown = max(self._first_slab_rows, 4 * sum(map(len, self._slabs)))
        try:
            return self._add_slab(max(num_rows, min(grown, self._max_slab_rows)))
        except MemoryError:  # as under `ulimit -v`, which also counts the rows that are never written
            return self._add_slab(num_rows)

    def _add_slab(self, num_rows: int) -> Slab:
        tensors = {name: self._allocate_tensor(num_rows, self._width) for name in self._names}
        self._slabs.append(Slab(tensors, num_rows))
        return self._slabs[-1]
