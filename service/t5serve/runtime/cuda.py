"""An NVIDIA GPU. A model that cannot run on it is refused, where onnxruntime would silently fall back to the CPU."""

import contextlib
import logging
import os
import platform
import threading

import joblib
import onnxruntime

from t5serve.bundle.manifest import Architecture, Decoding, Manifest, Precision
from t5serve.errors import DeviceLost
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.gpu import Gpu, NoCuda, newest_cuda
from t5serve.runtime.layout import Tiling
from t5serve.runtime.options import DeviceOptions

log = logging.getLogger("t5serve")

PROVIDER = "CUDAExecutionProvider"
# The fused attention kernel takes a bias only at a multiple of 8 keys.
TILING = Tiling(max_untiled=1024, tile_size=512, key_multiple=8)
# Each batch has a stream of its own, so the GPU runs one while the host finishes the last and prepares the next.
NUM_BULK_BATCHES = 2
MAX_BATCH_TOKENS = 16384
MIN_BATCH_TOKENS = 512
MAX_CACHE_TOKENS = 4 * MAX_BATCH_TOKENS
VALUE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}

# The bits of `sdpa_kernel`. Left to itself an H100 takes cuDNN, which builds a plan for each new shape.
FUSED_ATTENTION = 2
UNFUSED_ATTENTION = 16

# For a short text cuBLAS splits each sum into parts. By default it adds those up in fp16, where they can overflow
# before `alpha` scales them down. This value of ORT_CUDA_GEMM_OPTIONS keeps them in fp32.
NO_REDUCED_PRECISION_SUMS = "2"

# onnxruntime's wheel for each CPU has kernels for these compute capabilities. A kernel also runs on later minor ones.
CAPABILITIES = {
    "x86_64": [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)],
    "aarch64": [(8, 7), (8, 9), (9, 0), (10, 0), (11, 0), (12, 0)],
}
CUDA_VERSION = (13, 0)  # that the wheels were built with
OLDEST_DRIVER = 580  # the first for that version

# onnxruntime has no class for this error. These are the words of its arena, of CUDA and of cuBLAS.
OUT_OF_MEMORY = ("BFCArena::AllocateRawInternal", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")

WARNING, ERROR = 2, 3  # onnxruntime's levels of logging; the first is its default


class Cuda(Device):
    provider = PROVIDER
    copies_weights = True

    def __init__(self, manifest: Manifest, options: DeviceOptions) -> None:
        self._gpu = find_gpu(options.device, manifest.precision)
        self._has_bf16 = self._gpu.capability >= (8, 0)
        self.memory_device = ("cuda", self._gpu.index)
        self.arena = f"gpu:{self._gpu.index}"
        self.threads = options.threads or joblib.cpu_count()
        # Binding an input uploads it on a stream from the session's pool, and does not wait. With one run at a time the
        # pool has one stream, so the run comes after its uploads. `synchronize_inputs` would wait for the whole GPU.
        self.binding_lock = threading.Lock()
        self._sessions: list[onnxruntime.InferenceSession] = []

        spare_bytes = self._memory_beside_weights(manifest)
        cache_tokens = None
        if manifest.decoding:
            cache_tokens, cache_bytes = self._cache_size(manifest.decoding, spare_bytes // 2)
            spare_bytes -= cache_bytes
        value_bytes = self._value_bytes(manifest.precision)
        tokens = options.max_batch_tokens or batch_tokens(manifest.architecture, value_bytes, spare_bytes)
        self.tuning = Tuning(tokens, NUM_BULK_BATCHES, TILING, cache_tokens)
        self._announce(manifest.precision)
        os.environ["ORT_CUDA_GEMM_OPTIONS"] = NO_REDUCED_PRECISION_SUMS
        onnxruntime.preload_dlls()

    def arithmetic(self, precision: Precision) -> Precision:
        if precision == "bf16" and not self._has_bf16:
            return "fp32"
        return precision

    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        # Weights in the arena would make it round up to a power of two, and keep it from shrinking.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        attention = FUSED_ATTENTION | UNFUSED_ATTENTION
        # TF32, the default, keeps 10 bits of a float32's 23.
        providers = [(PROVIDER, {"device_id": self._gpu.index, "use_tf32": 0, "sdpa_kernel": attention})]
        # Each ScatterND warns the whole process's logger against duplicate rows, which ours never have.
        onnxruntime.set_default_logger_severity(ERROR)
        try:
            # Without enable_fallback=False, a failed run would move the session to the CPU for good.
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
        except Exception as error:
            raise NoCuda(f"CUDA did not start: {error}") from None
        finally:
            onnxruntime.set_default_logger_severity(WARNING)
        if session.get_providers()[0] != PROVIDER:
            raise NoCuda("CUDA did not start: check the GPU, its driver, and the CUDA and cuDNN libraries.")
        self._sessions.append(session)
        return session

    def recover(self, error: Exception) -> None:
        if any(words in str(error) for words in OUT_OF_MEMORY):
            for session in self._sessions:  # each has an arena of its own, in which the other's runs find no room
                self._shrink_arena(session)
        elif self._gpu.is_lost():
            raise DeviceLost(f"The GPU has failed: {error}") from error

    def _shrink_arena(self, session: onnxruntime.InferenceSession) -> None:
        """Free an arena's unused memory. onnxruntime does that only after a run, so one is started and terminated."""
        options = self.shrinking_options()
        options.terminate = True
        binding = session.io_binding()
        binding.bind_output(session.get_outputs()[0].name)
        with self.binding_lock, contextlib.suppress(RuntimeError):
            session.run_with_iobinding(binding, options)

    def _value_bytes(self, precision: Precision) -> int:
        return VALUE_BYTES[self.arithmetic(precision)]

    def _cache_size(self, decoding: Decoding, max_bytes: int) -> tuple[int, int]:
        """The tokens and the bytes of the KV cache. onnxruntime rounds its tensors up to a power of two."""
        arch = decoding.architecture
        num_tensors = 2 * arch.num_layers
        row_bytes = arch.attention_width * self._value_bytes(decoding.precision)
        tensor_bytes = min(max_bytes // num_tensors, MAX_CACHE_TOKENS * row_bytes)
        tensor_bytes = 2 ** tensor_bytes.bit_length() // 2
        return tensor_bytes // row_bytes, num_tensors * tensor_bytes

    def _memory_beside_weights(self, manifest: Manifest) -> int:
        arithmetic = self.arithmetic(manifest.precision)
        weight_bytes = _num_weights(manifest.architecture, is_decoder=False) * VALUE_BYTES[arithmetic]
        if decoding := manifest.decoding:
            value_bytes = self._value_bytes(decoding.precision)
            weight_bytes += _num_weights(decoding.architecture, is_decoder=True) * value_bytes
        free_bytes = self._gpu.free_memory()
        if weight_bytes < free_bytes:
            return free_bytes - weight_bytes
        cause = (
            f"the weights take {weight_bytes / 2**30:.1f} GiB in {arithmetic}, "
            f"and the {self._gpu.name} has {free_bytes / 2**30:.1f} GiB free."
        )
        if arithmetic == "fp32":
            cause += f" --precision {self._best_16_bits} halves them."
        raise NoCuda(cause)

    @property
    def _best_16_bits(self) -> Precision:
        return "bf16" if self._has_bf16 else "fp16"

    def _announce(self, precision: Precision) -> None:
        log.info("Device: cuda, the %s, with batches of up to %d tokens.", self._gpu.name, self.tuning.max_batch_tokens)
        if self.tuning.cache_tokens:
            log.info("Its KV cache holds %d tokens.", self.tuning.cache_tokens)
        if self.arithmetic(precision) == "fp32":
            log.info("It computes in fp32. --precision %s uses its tensor cores.", self._best_16_bits)


def find_gpu(device: str, precision: Precision) -> Gpu:
    """Open the GPU, and refuse it if the precision, the driver or onnxruntime cannot work with it."""
    if precision == "int8":
        raise NoCuda("int8 runs only on a CPU. For a GPU, export with --precision bf16.")
    if PROVIDER not in onnxruntime.get_available_providers():
        raise NoCuda("this onnxruntime has no CUDA provider. For a GPU, replace it with onnxruntime-gpu[cuda,cudnn].")
    _check_driver()
    gpu = Gpu(int(device.partition(":")[2] or 0))
    _check_kernels(gpu)
    return gpu


def _check_driver() -> None:
    major, minor = newest_cuda()
    if (major, minor) < CUDA_VERSION:
        raise NoCuda(
            f"the NVIDIA driver is too old: it supports CUDA {major}.{minor}, and onnxruntime needs CUDA "
            f"{CUDA_VERSION[0]}. Install driver {OLDEST_DRIVER} or later on the host."
        )


def _check_kernels(gpu: Gpu) -> None:
    """Refuse a GPU that onnxruntime has no kernels for. The model would load there, and fail in its first run."""
    capabilities = CAPABILITIES[platform.machine()]
    major, minor = gpu.capability
    if not any((major, 0) <= capability <= (major, minor) for capability in capabilities):
        listed = ", ".join("{}.{}".format(*capability) for capability in capabilities)
        raise NoCuda(
            f"onnxruntime has no kernels for the {gpu.name}, whose compute capability is {major}.{minor}. "
            f"On {platform.machine()} it has them for {listed}."
        )


def batch_tokens(arch: Architecture, value_bytes: int, spare_bytes: int) -> int:
    """The default batch size: the largest power of two at which all the batches that run at once fit."""
    # One more batch stands for the lane of small requests. The arena grows by doubling.
    batch_bytes = spare_bytes / (NUM_BULK_BATCHES + 1) / 2
    tokens = MAX_BATCH_TOKENS
    while tokens > MIN_BATCH_TOKENS and tokens * bytes_per_token(arch, value_bytes) > batch_bytes:
        tokens //= 2
    return tokens


def bytes_per_token(arch: Architecture, value_bytes: int) -> int:
    """The activations that one layer holds for a token at its peak. Every layer reuses the same memory."""
    residual_stream = 4 * arch.d_model * 4  # in float32: itself, its norm, an update and their sum
    attention = 8 * arch.attention_width  # queries, keys, values and the result, each packed and padded
    feed_forward = 3 * arch.d_ff
    return residual_stream + max(attention, feed_forward) * value_bytes


def _num_weights(arch: Architecture, is_decoder: bool) -> int:
    num_projections = 8 if is_decoder else 4
    num_vocabularies = 2 if is_decoder else 1  # the embedding, and a decoder's head
    return arch.num_layer_weights(num_projections) + num_vocabularies * arch.vocab_size * arch.d_model
