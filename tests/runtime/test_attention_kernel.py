"""The native kernel, the stock body and the plain definition in torch are the same attention."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from t5serve.runtime.bias import AttentionBias
from t5serve.runtime.layout import PADDED_LAYOUT, SequenceLayout, Tiling, attention_inputs
from t5serve_export.graph.functions import RelativeAttention
from t5serve_export.model.buckets import bucket_lookup
from t5serve_export.model.packed import AttentionInputs, attend_packed
from tests.runtime.operators import on_each_build, on_each_build_and_stock, run_operator

NUM_LAYERS = 2
TILING = Tiling(max_untiled=16, tile_size=16, key_multiple=8)
# A tile has 6 rows and 16 or 64 columns, keys come in blocks of 96, and a task takes 512 queries.
EDGES = [*range(1, 20), 31, 32, 33, 63, 64, 65, 95, 96, 97, 191, 192, 193, 255, 256, 257, 511, 512, 513]


def make_batch(sizes, num_heads=2, d_kv=8, bias_kind="bidirectional", seed=0, tiling=TILING, is_plain=False):
    """`sizes` has each text's numbers of queries and of keys. Keys lie scattered, as in a KV cache."""
    random = np.random.default_rng(seed)
    num_rows = sum(num_keys for _, num_keys in sizes) + 3
    free_rows = random.permutation(num_rows)
    texts = []
    for num_queries, num_keys in sizes:
        first_position = max(0, num_keys - num_queries) if bias_kind == "causal" else 0
        head_mask = random.choice([0, 1, 1, 0.5], (NUM_LAYERS, num_heads))
        text = SequenceLayout(num_queries, free_rows[:num_keys], first_position, None if is_plain else head_mask)
        if bias_kind == "gaps" and len(texts) != 1:  # as a mask leaves them, in all texts but one
            text = text._replace(key_positions=random.choice([1, 1, 1, 1, 2, 7, 100], num_keys).cumsum())
        texts.append(text)
        free_rows = free_rows[num_keys:]

    tables = random.normal(0, 3, (NUM_LAYERS, num_heads, 16)).astype(np.float32)
    if is_plain:
        tables[1:] = tables[0]
    bias = AttentionBias(tables, bucket_lookup(16, 40, bidirectional=bias_kind != "causal").numpy())
    if bias_kind == "causal":
        bias = bias.causal()
    if bias_kind == "none":
        bias = AttentionBias(np.zeros((NUM_LAYERS, num_heads, 1), np.float32), np.zeros(3, np.int64))

    def rows(count):
        return random.standard_normal((count, num_heads * d_kv), np.float32)

    num_tokens = sum(num_queries for num_queries, _ in sizes)
    tensors = {"queries": rows(num_tokens), "keys": rows(num_rows), "values": rows(num_rows)}
    return tensors | attention_inputs(texts, bias, tiling)


def attend(kernels, batch, layer=1, scale=0.5, threads=2, merged=False, read_rows=None):
    names = ["queries", "keys", "values", *AttentionInputs._fields, *PADDED_LAYOUT]
    function = RelativeAttention(num_heads=batch["head_mask"].shape[-1], merged=merged)
    inputs = {name: batch[name] for name in names} | {"num_live_rows": None, "read_rows": read_rows}
    if merged:
        inputs |= {"queries": np.hstack([batch[name] for name in names[:3]]), "keys": None, "values": None}
    return run_operator(kernels, function, inputs, threads=threads, layer=layer, scale=scale)


def by_definition(batch, layer=1, scale=0.5):
    tensors = {name: torch.tensor(array) for name, array in batch.items()}
    for name in ("queries", "keys", "values", "bias_tables", "head_mask"):
        tensors[name] = tensors[name].double()
    arguments = (tensors["queries"], tensors["keys"], tensors["values"], AttentionInputs.read(tensors))
    return attend_packed(*arguments, layer=layer, num_heads=batch["head_mask"].shape[-1], scale=scale).numpy()


@on_each_build_and_stock
@pytest.mark.parametrize("bias_kind", ["bidirectional", "causal", "none", "gaps"])
def test_every_length_around_a_tiles_edge(kernels, bias_kind):
    batch = make_batch([(length, length) for length in EDGES], bias_kind=bias_kind)
    np.testing.assert_allclose(attend(kernels, batch), by_definition(batch), atol=1e-5)


@on_each_build_and_stock
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.tuples(st.sampled_from(EDGES[:-3]), st.sampled_from(EDGES[:-3])), min_size=1, max_size=4),
    num_heads=st.integers(1, 9),
    d_kv=st.sampled_from([1, 3, 5, 6, 7, 8, 12, 17, 26, 32, 64, 128]),
    bias_kind=st.sampled_from(["bidirectional", "causal", "none", "gaps"]),
    layer=st.integers(0, NUM_LAYERS - 1),
    max_untiled=st.sampled_from([16, 1000]),
    is_plain=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_batch(kernels, sizes, num_heads, d_kv, bias_kind, layer, max_untiled, is_plain, seed):
    batch = make_batch(sizes, num_heads, d_kv, bias_kind, seed, Tiling(max_untiled, 24, key_multiple=8), is_plain)
    scale = d_kv**-0.5
    np.testing.assert_allclose(attend(kernels, batch, layer, scale), by_definition(batch, layer, scale), atol=1e-5)


@on_each_build_and_stock
@pytest.mark.parametrize(
    ("lengths", "is_plain", "way"),
    [
        ([16, 16], True, (True, False)),
        ([9, 1, 16], True, (True, True)),
        ([9, 1, 16], False, (False, True)),
        ([40, 3], True, (False, True)),
    ],
)
def test_merged_projections_on_each_way_through_the_stock_body(kernels, lengths, is_plain, way):
    batch = make_batch([(length, length) for length in lengths], is_plain=is_plain)
    num_tokens = len(batch["queries"])
    batch |= {"keys": batch["keys"][:num_tokens], "values": batch["values"][:num_tokens]}
    batch["key_rows"] %= num_tokens

    assert (batch["is_plain"].item(), batch["has_pads"].item()) == way
    np.testing.assert_allclose(attend(kernels, batch, merged=True), by_definition(batch), atol=1e-5)


@on_each_build_and_stock
def test_scores_far_apart_do_not_overflow(kernels):
    batch = make_batch([(200, 200), (1, 200)])
    np.testing.assert_allclose(attend(kernels, batch, scale=64.0), by_definition(batch, scale=64.0), atol=2e-4)


@on_each_build_and_stock
def test_a_nan_shows_in_its_own_text_and_in_no_other(kernels):
    batch = make_batch([(5, 5), (20, 20), (1, 9), (1, 4)])
    batch["head_mask"][:] = 1
    batch["keys"][batch["key_rows"][[0, 2], 3]] = np.nan
    batch["values"][batch["key_rows"][[0, 2], 3]] = np.nan
    is_nan = np.isnan(attend(kernels, batch)).all(axis=1)
    assert is_nan.tolist() == [True] * 5 + [False] * 20 + [True, False]


@on_each_build
def test_the_result_is_the_same_on_any_number_of_threads(kernels):
    batch = make_batch([(300, 300), (1, 50), (7, 7)], num_heads=5)
    np.testing.assert_array_equal(attend(kernels, batch, threads=1), attend(kernels, batch, threads=3))


@on_each_build
def test_the_rows_that_are_read_do_not_depend_on_which_others_are(kernels):
    batch = make_batch([(40, 40), (1, 9), (7, 7), (600, 600), (20, 20)])
    read_rows = np.array([0, 40, 48 + 530, 48 + 3, 667])  # none is of the third text

    some = attend(kernels, batch, read_rows=read_rows)

    np.testing.assert_array_equal(some[read_rows], attend(kernels, batch)[read_rows])
    with pytest.raises(InvalidArgument, match="a row is out of range"):
        attend(kernels, batch, read_rows=np.array([668]))


def set_entry(index, value):
    def change(array):
        array[index] = value
        return array

    return change


BAD_INPUTS = [
    ("queries", lambda array: array[:-1], "query_starts is out of range"),
    ("queries", lambda array: array[None], "wrong shape"),
    ("keys", lambda array: array[:, :-1], "keys has the wrong shape"),
    ("values", lambda array: array[:-1], "values has the wrong shape"),
    ("query_starts", set_entry(1, 99), "query_starts is out of range"),
    ("query_starts", lambda array: array[:-1], "query_starts has the wrong shape"),
    ("first_positions", set_entry(0, 2**62), "first_positions is out of range"),
    ("num_keys", set_entry(0, 0), "num_keys is out of range"),
    ("num_keys", set_entry(1, 99), "num_keys is out of range"),
    ("key_rows", set_entry((1, 2), -1), "key_rows is out of range"),
    ("key_rows", set_entry((1, 2), 10**6), "key_rows is out of range"),
    ("key_rows", lambda array: array[0], "key_rows has the wrong shape"),
    ("key_positions", set_entry((0, 0, 2), 1), "key_positions is out of range"),
    ("key_positions", set_entry((0, 0, 0), -1), "key_positions is out of range"),
    ("key_positions", lambda array: array[:, :, :-1], "key_positions has the wrong shape"),
    ("bias_tables", lambda array: array[:1], "lacks this layer"),
    ("bias_tables", lambda array: array[:, :, :4], "a bucket is out of range"),
    ("bucket_lookup", lambda array: array[:-1], "bucket_lookup has the wrong shape"),
    ("bucket_lookup", lambda array: array[:0], "bucket_lookup has the wrong shape"),
    ("head_mask", lambda array: array[:, :1], "head_mask has the wrong shape"),
]


@on_each_build
@pytest.mark.parametrize(("name", "change", "message"), BAD_INPUTS)
def test_a_bad_input_is_an_error(kernels, name, change, message):
    batch = make_batch([(4, 4), (6, 6)])
    batch[name] = np.ascontiguousarray(change(batch[name]))
    with pytest.raises(InvalidArgument, match=message):
        attend(kernels, batch)


@on_each_build
def test_keys_without_values_are_an_error(kernels):
    with pytest.raises(InvalidArgument, match="keys and values come together"):
        attend(kernels, make_batch([(4, 4)]) | {"values": None})
