"""Linear layers: the native kernel and the stock body against torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException
from torch.nn.functional import pad

from t5serve.runtime.kernels import usable_kernels
from t5serve_export.graph.functions.linear import ACTIVATION_STEPS, Linear
from t5serve_export.graph.int8 import (
    ROTATION_DEPTH,
    SCALE_DEPTH,
    choose_smoothing,
    hadamard,
    round_to_int8,
    to_int8_panels,
)
from t5serve_export.graph.weights import to_panels
from t5serve_export.model.blocks import make_activation
from tests.runtime.operators import on_each_build, on_each_build_and_stock, run_operator

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
# Around the edges of a tile, of a slice of weights and of a block of outputs, for any instruction set.
ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 95, 96, 97, 200]
DEPTHS = [1, 2, 3, 7, 8, 9, 17, 127, 128, 129, 255, 256, 257, 384, 385, 511, 512, 513, 1100]
WIDTHS = [1, 7, 8, 15, 16, 17, 63, 64, 65, 257, 511, 512, 513, 2100]


def store(weight, dtype):
    """The tensors that go into the file, and the layer's product by definition, in float64."""
    if dtype != torch.int8:
        return {"panels": to_panels(weight.to(dtype))}, lambda x: x.double() @ weight.to(dtype).double().T
    padding = (0, -weight.shape[1] % SCALE_DEPTH)
    smoothing = 2.0 ** torch.randint(-1, 2, [weight.shape[1] + padding[1]])
    levels, scales = to_int8_panels(weight, smoothing)

    def rounded(rows):
        levels, scales = round_to_int8(rows)
        return (levels * scales.double()).flatten(1)

    def multiply(x):
        return rounded(pad(x, padding) * smoothing) @ rounded(pad(weight, padding) / smoothing).T / ROTATION_DEPTH

    return {"panels": levels, "scales": scales, "smoothing": smoothing}, multiply


def linear(kernels, x, stored, width, *, activation=None, bias=None, gate=None, residual=None, norm=None, **overrides):
    optional = {"bias": bias, "gate": gate, "residual": residual, "norm": norm}
    present = {name: tensor is not None for name, tensor in optional.items()}
    function = Linear(int8="scales" in stored, activation=activation, **present)
    inputs = {"x": x.numpy(), "panels": None, "scales": None, "smoothing": None}
    for name, tensor in optional.items():
        inputs[name] = None if tensor is None else tensor.numpy()
    inputs |= {"num_live_rows": None, "read_columns": overrides.pop("read_columns", None)}
    inputs["pad_ranges"] = overrides.pop("pad_ranges", None)
    depth = len(stored["smoothing"]) if "smoothing" in stored else x.shape[-1]
    attributes = {"shape": [depth, width], "width": width, "activation": function.activation_number}
    attributes |= {"may_round_inputs": 0, "pad_tolerance": 0.0}
    return run_operator(kernels, function, inputs, stored, **attributes | overrides)


@on_each_build_and_stock
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    num_rows=st.sampled_from(ROWS),
    depth=st.sampled_from(DEPTHS),
    width=st.sampled_from(WIDTHS),
    activation=st.sampled_from([None, *ACTIVATION_STEPS]),
    extras=st.sets(st.sampled_from(["bias", "gate", "residual"])),
)
def test_any_linear_layer(kernels, dtype, num_rows, depth, width, activation, extras):
    torch.manual_seed(depth * width)
    x = torch.randn(num_rows, depth)
    if dtype == torch.int8:  # such numbers rotate exactly, in whichever order they are added, and so round alike
        x = torch.randint(-2048, 2049, x.shape) / 1024
    stored, multiply = store(torch.randn(width, depth) / depth**0.5, dtype)
    shapes = {"bias": (width,), "gate": (num_rows, width), "residual": (num_rows, width)}
    tensors = {name: torch.rand(shapes[name]) * 2 - 1 for name in sorted(extras)}

    expected = multiply(x) + tensors.get("bias", 0)
    if activation:
        expected = make_activation(activation)(expected)
    expected = expected * tensors.get("gate", 1) + tensors.get("residual", 0)
    result = linear(kernels, x, stored, width, activation=activation, **tensors)
    np.testing.assert_allclose(result, expected.numpy(), atol=1e-5)


@on_each_build_and_stock
@settings(max_examples=20, deadline=None, derandomize=True)
@given(num_rows=st.sampled_from(ROWS), width=st.sampled_from(WIDTHS), size=st.sampled_from([1e-3, 1, 2e5]))
def test_the_norm_of_the_sum_is_a_second_output(kernels, num_rows, width, size):
    torch.manual_seed(width)
    x, residual = size * torch.randn(num_rows, 9), size * torch.randn(num_rows, width)
    stored, multiply = store(torch.randn(width, 9) / 3, torch.float32)
    norm = 4 * torch.rand(width) - 2

    total, normed = np.split(linear(kernels, x, stored, width, residual=residual, norm=norm, epsilon=1e-6), 2)

    np.testing.assert_allclose(total, (multiply(x) + residual).numpy(), atol=1e-5 * size)
    expected = torch.rms_norm(torch.from_numpy(total).double(), [width], norm.double(), eps=1e-6)
    np.testing.assert_allclose(normed, expected.numpy(), atol=1e-5)


@on_each_build
@settings(max_examples=60, deadline=None, derandomize=True)
@given(num_rows=st.sampled_from(ROWS), depth=st.sampled_from([*DEPTHS, 18, 254, 258]), width=st.sampled_from(WIDTHS))
def test_only_the_bfloat16_instruction_rounds_inputs(kernels, num_rows, depth, width):
    torch.manual_seed(depth * width)
    x = torch.randn(num_rows, depth)
    stored, multiply = store(torch.randn(width, depth) / depth**0.5, torch.bfloat16)
    result = linear(kernels, x, stored, width, may_round_inputs=1)
    if kernels.build == "avx512-bf16" and depth % 2 == 0:
        x = x.bfloat16()
    np.testing.assert_allclose(result, multiply(x).numpy(), atol=1e-5)


@on_each_build
@pytest.mark.parametrize("activation", ACTIVATION_STEPS)
def test_activations_over_their_whole_range(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e20, -1e4, -90, 90, 1e4, 1e20, torch.nan])])[:, None]
    result = linear(kernels, x, store(torch.ones(1, 1), torch.float32)[0], 1, activation=activation)
    np.testing.assert_allclose(result, make_activation(activation)(x.double()).numpy(), atol=1e-6, rtol=1e-6)


@on_each_build
def test_every_finite_float16_is_widened_exactly(kernels):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = weight[weight.isfinite()][:, None]
    result = linear(kernels, torch.ones(1, 1), {"panels": to_panels(weight)}, len(weight))
    np.testing.assert_array_equal(result, weight.T.float().numpy())


@on_each_build
def test_int8_sums_neither_saturate_nor_overflow(kernels):
    """A lone number rotates to a run of equal magnitudes, so every level on both sides is 127 or -127."""
    x = torch.zeros(1, 1024)
    x[0, ::ROTATION_DEPTH] = 1
    levels, scales = to_int8_panels(torch.cat([x, -x]), torch.ones(1024))
    assert (levels[0, :, :, :2].abs() == 127).all()
    stored = {"panels": levels, "scales": scales, "smoothing": torch.ones(1024)}
    np.testing.assert_allclose(linear(kernels, 3e30 * x, stored, 2), [[24e30, -24e30]], 1e-6)


@on_each_build
def test_every_build_gives_the_portable_ones_levels_for_any_inputs(kernels):
    """The weights rotate to the identity, so each output is one input's level times its scale."""
    torch.manual_seed(0)
    x = torch.randn(1000, 256) * torch.randn(256).exp()
    identity = torch.block_diag(*[hadamard(ROTATION_DEPTH)] * 2)
    levels, scales = to_int8_panels(identity, torch.ones(256))
    stored = {"panels": levels, "scales": scales, "smoothing": torch.rand(256) + 0.5}
    np.testing.assert_array_equal(linear(kernels, x, stored, 256), linear(usable_kernels()[-1], x, stored, 256))


@on_each_build
def test_int8_is_close_to_the_true_product_despite_outliers(kernels):
    torch.manual_seed(0)
    sizes = torch.ones(600)
    sizes[::50] = 40  # channels that are always large
    x, weight = torch.randn(50, 600) * sizes, torch.randn(70, 600) / sizes
    x[range(50), range(1, 600, 12)] = 30  # and one number of each row
    smoothing = choose_smoothing(weight, sizes)
    levels, scales = to_int8_panels(weight, smoothing)
    result = linear(kernels, x, {"panels": levels, "scales": scales, "smoothing": smoothing}, 70)
    expected = (x @ weight.T).numpy()
    assert np.linalg.norm(result - expected) < 0.012 * np.linalg.norm(expected)


@on_each_build
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_does_not_depend_on_the_others(kernels, dtype):
    torch.manual_seed(0)
    x = torch.randn(101, 300)
    x[3, 5], x[4], x[5] = torch.nan, 1e20, 0
    stored, _ = store(torch.randn(70, 300), dtype)
    together = linear(kernels, x, stored, 70)
    assert np.isnan(together[3]).all() and not together[5].any()
    for row in (2, 100):
        np.testing.assert_array_equal(linear(kernels, x[[row]], stored, 70), together[[row]])


@on_each_build
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_columns_that_nothing_reads_are_skipped(kernels, dtype):
    torch.manual_seed(0)
    x = torch.randn(100, 20)
    stored, _ = store(torch.randn(200, 20), dtype)
    some = linear(kernels, x, stored, 200, read_columns=np.array([3, 199]))
    np.testing.assert_array_equal(some[:, [3, 199]], linear(kernels, x, stored, 200)[:, [3, 199]])
    assert np.isneginf(some[:, 64:192]).all()


@on_each_build
def test_bad_shapes_are_errors(kernels):
    x = torch.ones(3, 10)
    stored, _ = store(torch.ones(20, 10), torch.float32)
    integers, _ = store(torch.ones(20, 10), torch.int8)
    sums = torch.ones(3, 20)
    calls = [
        ("panels has the wrong shape", lambda: linear(kernels, torch.ones(3, 11), stored, 20)),
        ("panels has the wrong shape", lambda: linear(kernels, x, stored, 65)),
        ("inputs has the wrong shape", lambda: linear(kernels, x[0], stored, 20)),
        ("bias has the wrong shape", lambda: linear(kernels, x, stored, 20, bias=torch.ones(19))),
        ("gate has the wrong shape", lambda: linear(kernels, x, stored, 20, gate=torch.ones(2, 20))),
        ("residual has the wrong shape", lambda: linear(kernels, x, stored, 20, residual=torch.ones(20))),
        ("norm_weight has", lambda: linear(kernels, x, stored, 20, residual=sums, norm=torch.ones(19), epsilon=0.1)),
        ("need scales", lambda: linear(kernels, x, {"panels": integers["panels"]}, 20)),
        ("scales has the wrong shape", lambda: linear(kernels, x, integers | {"scales": torch.ones(3)}, 20)),
        ("smoothing has the wrong shape", lambda: linear(kernels, x, integers | {"smoothing": torch.ones(10)}, 20)),
        ("a column is out of range", lambda: linear(kernels, x, stored, 20, read_columns=np.array([20]))),
        ("width is out of range", lambda: linear(kernels, x, stored, -1)),
    ]
    for message, call in calls:
        with pytest.raises((InvalidArgument, RuntimeException), match=message):
            call()
