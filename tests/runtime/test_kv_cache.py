"""The KV cache's pool: how it grows and shrinks on a CPU, and that a reserved one does neither."""

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.runtime import kv_cache
from t5serve.runtime.kv_cache import CachePool


@pytest.fixture
def arch(tiny_bundle, monkeypatch):
    arch = Bundle.open(tiny_bundle).manifest.architecture
    values_per_row = 2 * arch.num_layers * arch.attention_width
    monkeypatch.setattr(kv_cache, "FIRST_SLAB_VALUES", 10 * values_per_row)
    monkeypatch.setattr(kv_cache, "SLAB_VALUES", 100 * values_per_row)
    return arch


def in_little_memory(max_rows):
    def allocate(num_rows, width):
        if num_rows > max_rows:
            raise MemoryError
        return np.empty((num_rows, width))

    return allocate


def test_the_pool_grows_with_the_load_and_keeps_one_slab_when_it_ends(arch):
    pool = CachePool(arch, in_little_memory(1000))
    caches = [pool.allocate(length, 1) for length in (7, 7, 20, 20, 200)]
    assert [len(cache.slab) for cache in caches] == [10, 40, 40, 100, 201]

    for cache in caches:
        cache.release()
    assert pool.allocate(1, 1).slab is caches[3].slab
    assert pool.allocate(200, 1).slab is not caches[4].slab


def test_where_a_larger_slab_does_not_fit_a_sequence_gets_just_its_own_rows(arch):
    pool = CachePool(arch, in_little_memory(30))

    assert [len(pool.allocate(length, 1).slab) for length in (7, 11)] == [10, 12]


def test_a_reserved_pool_neither_grows_nor_shrinks(arch):
    pool = CachePool(arch, in_little_memory(1000))
    pool.reserve(500)
    first = pool.allocate(400, 1)
    with pytest.raises(MemoryError):
        pool.allocate(99, 1)

    first.release()
    assert pool.allocate(499, 1).slab is first.slab
