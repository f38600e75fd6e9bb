"""The stubs see what onnxruntime asks of a GPU. They compute nothing, so no test here is about numbers."""

import numpy as np
import onnx.parser
import pytest

from tests.cuda_stub import scenarios
from tests.cuda_stub.process import run_on

pytestmark = pytest.mark.cuda_stub

HEADER = '<ir_version: 12, opset_import: ["" : 24]>'
ATTENTION = """
attend (float[B, L, 128] x) => (float[B, L, 128] y) {
    y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)
}
"""
# The size of NonZero's output depends on its input's values, so the host must wait to learn it.
WAITING = """
count (float[B, L, 128] x) => (int64[3, N] y, float[B, L, 128] z) {
    y = NonZero(x)
    size = Size(y)
    scale = Cast<to = 1>(size)
    z = Mul(x, scale)
}
"""
X = np.zeros((4, 1024, 128), np.float32)


def serialized(graph):
    return onnx.parser.parse_model(HEADER + graph).SerializeToString()


@pytest.mark.parametrize(("gpu", "architecture"), [("T4", "Sm75"), ("A100", "Sm80"), ("H100", "Sm80")])
def test_kernels_copies_and_memory_are_recorded(gpu, architecture):
    record = run_on(gpu, scenarios.record_run, serialized(ATTENTION), {"x": X})

    [kernel] = record.names("launch")
    assert "attention_kernel_batched" in kernel
    assert architecture in kernel
    assert record.size("upload") == record.size("download") == X.nbytes
    assert record.peak_allocation() >= 2 * X.nbytes
    assert record.waits_between_kernels() == []


def test_a_wait_between_kernels_is_recorded():
    record = run_on("A100", scenarios.record_run, serialized(WAITING), {"x": X})

    assert record.waits_between_kernels() == ["cudaMemcpy"]


def test_running_out_of_memory_passes_and_a_fatal_error_is_reported():
    errors = run_on("A100", scenarios.errors_as_the_gpu_fails, serialized(ATTENTION), {"x": X})

    assert "Failed to allocate memory" in errors["no memory"]
    assert errors["memory again"] is None
    assert "illegal memory access" in errors["fatal"]
