"""How a GPU is chosen or refused, and what follows when it fails."""

import re

import pytest

from tests.cuda_stub import model_scenarios
from tests.cuda_stub.bundles import T5, write_bundle
from tests.cuda_stub.process import run_on

pytestmark = pytest.mark.cuda_stub


@pytest.fixture(scope="module")
def whole(bundle_of, tiny_checkpoint):
    """A bundle with weights and a tokenizer."""
    return bundle_of(tiny_checkpoint, decoder=True)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folders = {}
    for precision in ("fp32", "bf16"):
        folders[precision] = write_bundle(tmp_path_factory.mktemp(precision), T5, precision, decoder=True)
    return folders


def opening(gpu, folder, device="cuda", free_bytes=None):
    return run_on(gpu, model_scenarios.opening, folder, device, free_bytes)


@pytest.mark.parametrize(("gpu", "name"), [("V100", "Tesla V100"), ("B200", "NVIDIA B200")])
def test_a_gpu_without_kernels_is_refused_by_name(bundles, gpu, name):
    assert f"asked for, but onnxruntime has no kernels for the {name}" in opening(gpu, bundles["fp32"])


@pytest.mark.parametrize(("gpu", "is_refused"), [("T4", True), ("A100", True), ("H100", False), ("B200", False)])
def test_the_wheel_for_arm_has_kernels_for_other_gpus(gpu, is_refused):
    refusal = run_on(gpu, model_scenarios.refusal_of_gpu, "aarch64")

    if is_refused:
        assert "On aarch64 it has them for 8.7, 8.9, 9.0, 10.0, 11.0, 12.0." in refusal
    else:
        assert refusal is None


def test_a_driver_that_is_too_old_is_named_with_the_version_needed():
    refusal = run_on("A100", model_scenarios.refusal_of_gpu, "x86_64", 12040)

    assert "it supports CUDA 12.4, and onnxruntime needs CUDA 13. Install driver 580 or later" in refusal


def test_no_run_reads_an_input_that_another_stream_is_still_uploading(bundles):
    record = run_on("A100", model_scenarios.decoding_in_three_threads, bundles["bf16"], True)
    unlocked = run_on("A100", model_scenarios.decoding_in_three_threads, bundles["bf16"], False)

    assert len(record.names("upload")) > 300
    assert record.uploads_read_too_early() == []
    assert "cudaDeviceSynchronize" not in record.names("wait")
    assert unlocked.uploads_read_too_early() != []


def test_auto_takes_the_cpu_and_says_why(bundles):
    log = opening("V100", bundles["fp32"], "auto")

    assert "Device: cpu, because onnxruntime has no kernels for the Tesla V100" in log
    assert log.endswith("CPUExecutionProvider")


def test_a_missing_gpu_and_a_full_one_are_refused(bundles):
    assert "no GPU number 1" in opening("T4", bundles["fp32"], "cuda:1")
    assert "GiB free. --precision bf16 halves them." in opening("A100", bundles["fp32"], free_bytes=2**20)


@pytest.mark.parametrize(
    ("gpu", "precision", "advice"), [("A100", "fp32", ["bf16"]), ("A100", "bf16", []), ("T4", "bf16", ["fp16"])]
)
def test_the_log_names_the_precision_for_the_tensor_cores_and_is_otherwise_quiet(
    bundles, capfd, gpu, precision, advice
):
    log = opening(gpu, bundles[precision])

    assert re.findall(r"--precision (\w+) uses its tensor cores", log) == advice
    assert log.endswith("CUDAExecutionProvider")
    assert capfd.readouterr().err == ""


def test_batches_and_the_kv_cache_are_smaller_on_a_gpu_with_little_room(bundles):
    assert "up to 16384 tokens" in opening("A100", bundles["fp32"])
    log = opening("A100", bundles["fp32"], free_bytes=100 * 2**20)
    assert "up to 1024 tokens" in log and "KV cache holds 16384 tokens" in log


def test_no_graph_rounds_to_tf32_or_moves_to_the_cpu_after_a_failure(bundles):
    encoder, decoder = run_on("A100", model_scenarios.settings_of_graphs, bundles["fp32"])

    assert encoder == decoder == {"tf32": "0", "falls back": False}


def test_two_batches_run_at_once(whole):
    assert run_on("A100", model_scenarios.batches_that_meet, whole) is None


def test_a_batch_that_does_not_fit_runs_in_halves(whole):
    num_results, batch_sizes = run_on("T4", model_scenarios.encoding_in_little_memory, whole)

    assert num_results == 32
    assert batch_sizes.count(max(batch_sizes) // 2) == 2


def test_running_out_of_memory_frees_the_other_graphs_arena(bundles):
    outcomes = run_on("A100", model_scenarios.running_out_of_memory, bundles["bf16"])

    assert "Failed to allocate memory" in outcomes["first"]
    assert outcomes["freed"] > 2**25
    assert outcomes["second"] is None


def test_a_fatal_error_stops_the_engine_and_a_bad_batch_does_not(whole):
    outcomes = run_on("A100", model_scenarios.failing, whole)

    assert re.match("InvalidArgument: .*no such tap", outcomes["bad batch"])
    assert re.match("DeviceLost: .*illegal memory access", outcomes["fatal"], re.DOTALL)
    assert "Inference has stopped" in outcomes["request"]
    assert not outcomes["alive"]


def test_the_check_fails_on_a_gpu_that_computes_nothing(whole, capfd):
    error = run_on("A100", model_scenarios.checking, whole)

    cases = "transformers, at once, lengths, batches, padding, internals, edits, decoder, reranking"
    assert f"wrong numbers: {cases}" in error
    assert "MiB on the GPU" in capfd.readouterr().out


def test_cublas_may_not_add_up_partial_sums_in_fp16(tmp_path):
    modes = run_on("A100", model_scenarios.math_modes, write_bundle(tmp_path, T5, "fp16"))

    assert modes == {16}  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
