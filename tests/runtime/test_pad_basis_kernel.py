"""A linear layer over pads: each row is within its bound of the plain product, whatever the rows are."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.runtime.operators import on_each_build
from tests.runtime.test_linear_kernel import DTYPES, linear, store

LEAST_TOLERANCE = 1e-6  # the kernel's


def rows_of_rank(count, depth, rank, decay=1.0, noise=0.0):
    directions = torch.randn(rank, depth) * decay ** torch.arange(rank)[:, None]
    return torch.randn(count, rank) @ directions + noise * torch.randn(count, depth)


def as_multiplied(kernels, x, ranges, tolerance, **options):
    """With the identity as weights, a layer's outputs are what it takes its inputs to be."""
    depth = x.shape[1]
    stored, _ = store(torch.eye(depth), torch.float32)
    ranges = np.array(ranges, np.int64)
    return torch.from_numpy(linear(kernels, x, stored, depth, pad_ranges=ranges, pad_tolerance=tolerance, **options))


def limits_of(x, tolerance):
    x = x.double()
    return torch.maximum(tolerance * x.abs().sum(dim=1) / x.shape[1] ** 0.5, LEAST_TOLERANCE * x.norm(dim=1))


@on_each_build
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    num_pads=st.sampled_from([0, 1, 2, 5, 6, 7, 48, 97, 130, 530]),
    depth=st.sampled_from([1, 7, 17, 64, 511, 513, 600]),
    rank=st.sampled_from([0, 1, 2, 9, 40, 64, 65, 255, 257, 600]),
    decay=st.sampled_from([1.0, 0.9, 0.3]),
    noise=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
    tolerance=st.sampled_from([5e-6, 3e-3]),
    spread=st.sampled_from([0, 3, 30]),
)
def test_rows_of_any_rank_and_size_stay_within_the_bound(
    kernels, num_pads, depth, rank, decay, noise, tolerance, spread
):
    torch.manual_seed(num_pads + depth + rank)
    pads = rows_of_rank(num_pads, depth, rank, decay, noise * tolerance)
    pads *= 10 ** (spread * (2 * torch.rand(num_pads, 1) - 1))
    x = torch.cat([torch.randn(3, depth), pads, torch.randn(2, depth)])

    result = as_multiplied(kernels, x, [[3, 3 + num_pads]], tolerance)

    assert ((result - x).double().norm(dim=1) <= 1.001 * limits_of(x, tolerance)).all()
    assert torch.equal(result[:3], x[:3]) and torch.equal(result[-2:], x[-2:])


@on_each_build
def test_pads_of_low_rank_go_through_the_basis_and_those_of_full_rank_do_not(kernels):
    torch.manual_seed(0)
    x = torch.cat([rows_of_rank(100, 600, 8, noise=1e-4), torch.randn(100, 600)])
    result = as_multiplied(kernels, x, [[0, 100], [100, 200]], 3e-3)
    assert torch.linalg.matrix_rank(result[:100].double(), rtol=1e-6) < 16
    assert torch.equal(result[100:], x[100:])


@on_each_build
def test_a_row_that_deceives_the_sketch_is_multiplied_as_it_is(kernels):
    """Channels that lie 512 apart share a number of the sketch. So one of these two changes cancels out in it."""
    torch.manual_seed(0)
    x = rows_of_rank(100, 600, 3)
    x[40, [5, 517]] += torch.tensor([1.0, 1.0])
    x[41, [9, 521]] += torch.tensor([1.0, -1.0])
    x[42, [5, 517]] += torch.tensor([1.0, -1.0])
    result = as_multiplied(kernels, x, [[0, 100]], 1e-4)
    assert ((result - x).norm(dim=1) <= limits_of(x, 1e-4)).all()


@on_each_build
def test_an_outlier_channel_does_not_hide_the_others(kernels):
    torch.manual_seed(0)
    x = rows_of_rank(200, 600, 30, decay=0.7)
    x[:, 7] = 1000 + torch.randn(200)  # 3e-3 of a row's length is then a tenth of all its other channels
    result = as_multiplied(kernels, x, [[0, 200]], 3e-3)
    others = torch.arange(600) != 7
    assert not torch.equal(result, x)
    assert ((result - x)[:, others].norm(dim=1) / x[:, others].norm(dim=1)).max() < 0.02


@on_each_build
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_row_alone(kernels, dtype, bad):
    torch.manual_seed(0)
    x = rows_of_rank(80, 40, 3)
    x[[0, 33], 4] = bad
    stored, _ = store(torch.randn(20, 40), dtype)
    result = linear(kernels, x, stored, 20, pad_ranges=np.array([[0, 80]]), pad_tolerance=1e-3)
    assert np.flatnonzero(~np.isfinite(result).all(axis=1)).tolist() == [0, 33]


@on_each_build
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_text_has_the_same_result_in_any_batch_and_on_any_threads(kernels, dtype):
    """The layer has every step that can follow a product, and a last strip that is not full."""
    torch.manual_seed(0)
    depth, width = 300, 530
    texts = [torch.cat([torch.randn(5, depth), rows_of_rank(count, depth, 12, decay=0.6)]) for count in (70, 61)]
    x = torch.cat([*texts, torch.randn(9, depth)])
    stored, multiply = store(torch.randn(width, depth) / depth**0.5, dtype)
    bias, gate, residual = torch.randn(width), torch.rand(len(x), width), torch.randn(len(x), width)

    def run(rows, ranges, threads):
        steps = {"bias": bias, "activation": "relu", "gate": gate[rows], "residual": residual[rows]}
        options = {"pad_ranges": np.array(ranges, np.int64).reshape(-1, 2), "pad_tolerance": 1e-5, "threads": threads}
        return linear(kernels, x[rows], stored, width, **steps, **options)

    together = run(slice(None), [[5, 75], [80, 141]], threads=2)
    alone = [run(slice(0, 75), [[5, 75]], 1), run(slice(75, 141), [[5, 66]], 1), run(slice(141, None), [], 1)]
    np.testing.assert_array_equal(together, np.concatenate(alone))
    expected = (multiply(x) + bias).relu() * gate + residual
    np.testing.assert_allclose(together, expected, atol=0.1 if dtype == torch.int8 else 1e-4)


@on_each_build
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_the_pads_do_not_share_one_rounding_error(kernels, dtype):
    """Attention would not average it out."""
    torch.manual_seed(0)
    x = torch.randn(256) + 0.01 * rows_of_rank(120, 256, 2)
    stored, _ = store(torch.randn(64, 256), dtype)
    options = {"may_round_inputs": 1, "pad_tolerance": 1e-3}
    # Rows that are far apart round independently, so their mean is the product with the stored weights.
    offsets = torch.randn(2000, 256) * 0.3
    spread = torch.cat([x.mean(dim=0) + offsets, x.mean(dim=0) - offsets])
    expected = linear(kernels, spread, stored, 64, **options).mean(axis=0, dtype=np.float64)

    result = linear(kernels, x, stored, 64, pad_ranges=np.array([[0, 120]]), **options).mean(axis=0)
    assert np.linalg.norm(result - expected) / np.linalg.norm(expected) < 5e-4


@on_each_build
@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([[0, 11]], "out of range"),
        ([[-1, 4]], "out of range"),
        ([[5, 4]], "out of order"),
        ([[0, 6], [5, 9]], "out of order"),
        ([[0, 4, 8]], "wrong shape"),
    ],
)
def test_bad_ranges_are_an_error(kernels, ranges, message):
    with pytest.raises(InvalidArgument, match=message):
        as_multiplied(kernels, torch.ones(10, 4), ranges, 1e-3)
