"""Load a graph into onnxruntime, on the device that was asked for and on no other."""

import ctypes
import logging
import mmap
import sys

import onnxruntime

from t5serve.bundle.manifest import Precision
from t5serve.errors import SetupError
from t5serve.runtime.graph import Graph

log = logging.getLogger("t5serve")

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def check_device(device: str, precision: Precision) -> None:
    """Refuse a device that cannot work, as far as that shows without a model."""
    if device == "cpu":
        _check_cpu(precision, "--device is cpu.")
    elif obstacle := _cuda_obstacle(precision):
        _without_cuda(device, precision, obstacle)


GraphFiles = tuple[bytes, str, mmap.mmap]


def open_graph(path: GraphFiles, precision: Precision, device: str, threads: int) -> Graph:
    """`device` is `auto`, `cpu`, `cuda` or `cuda:N`."""
    check_device(device, precision)
    if device != "cpu":
        try:
            session = _open_cuda(path, precision, int(device.partition(":")[2] or 0), threads)
        except SetupError as error:
            _without_cuda(device, precision, str(error))
            log.info("Device: cpu, because %s", error)
        else:
            log.info("Device: cuda, which onnxruntime could start.")
            return Graph(session)
    try:
        return Graph(_load(path, CPU_PROVIDER, {}, threads))
    except Exception as error:
        raise SetupError(f"onnxruntime cannot load the graph: {error}") from None


def _cuda_obstacle(precision: Precision) -> str | None:
    if precision == "int8":
        return "int8 runs only on a CPU. For a GPU, export with --precision fp16."
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "this onnxruntime has no CUDA provider. For a GPU, replace it with onnxruntime-gpu[cuda,cudnn]."
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:  # onnxruntime would blame CUDA and cuDNN
        return "there is no NVIDIA driver here. Install one, and start a container with a GPU (--gpus)."
    return None


def _without_cuda(device: str, precision: Precision, obstacle: str) -> None:
    """Returns only if the CPU will do."""
    if device != "auto":
        raise SetupError(f"--device {device} was asked for, but {obstacle}") from None
    _check_cpu(precision, obstacle)


def _check_cpu(precision: Precision, reason: str) -> None:
    """The CPU provider cannot load bf16, and would run fp16 as fp32 without saying so."""
    if precision in ("fp16", "bf16"):
        raise SetupError(f"{precision} runs only on CUDA, but {reason} For a CPU, use --precision fp32 or int8.")


def _open_cuda(path: GraphFiles, precision: Precision, index: int, threads: int) -> onnxruntime.InferenceSession:
    if obstacle := _cuda_obstacle(precision):
        raise SetupError(obstacle)
    onnxruntime.preload_dlls()
    try:
        # TF32, the default, keeps 10 bits of a float32's 23.
        session = _load(path, CUDA_PROVIDER, {"device_id": index, "use_tf32": 0}, threads)
    except Exception as error:
        raise SetupError(f"CUDA did not start: {error}") from None
    if session.get_providers()[0] != CUDA_PROVIDER:  # onnxruntime falls back without failing
        raise SetupError("CUDA did not start: check the GPU, its driver, and the CUDA and cuDNN libraries.")
    return session


def _load(
    path: GraphFiles, provider: str, provider_options: dict[str, int], threads: int
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Between runs the cores belong to tokenizing and serializing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory plan holds for one set of shapes, and ours never repeat: the plans would only pile up.
    options.enable_mem_pattern = False
    model, name, weights = path
    options.add_external_initializers_from_files_in_memory([name], [weights], [len(weights)])
    # Without enable_fallback=False, a failed run on CUDA would move the session to the CPU for good.
    return onnxruntime.InferenceSession(model, options, providers=[(provider, provider_options)], enable_fallback=False)
