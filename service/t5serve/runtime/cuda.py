"""An NVIDIA GPU. The model runs there whole, or is refused: onnxruntime alone would fall back without failing."""

import ctypes
import sys

import onnxruntime

from t5serve.bundle.manifest import Manifest, Precision
from t5serve.errors import SetupError
from t5serve.runtime.cpu import usable_cpus
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.layout import Tiling
from t5serve.runtime.options import DeviceOptions

PROVIDER = "CUDAExecutionProvider"
# The fused attention kernel takes a bias only at a multiple of 8 keys.
TILING = Tiling(max_untiled=1024, tile_size=512, key_multiple=8)
BATCH_TOKENS = 16384


class NoCuda(SetupError):
    """Its message says why, in the middle of a sentence."""


class Cuda(Device):
    provider = PROVIDER

    def __init__(self, manifest: Manifest, options: DeviceOptions) -> None:
        check_cuda(manifest.precision)
        index = int(options.device.partition(":")[2] or 0)
        self.place = ("cuda", index)
        self.arena = f"gpu:{index}"
        self.threads = options.threads or usable_cpus()
        self.tuning = Tuning(options.max_batch_tokens or BATCH_TOKENS, 1, TILING)
        onnxruntime.preload_dlls()

    def arithmetic(self, precision: Precision) -> Precision:
        return precision

    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        # TF32, the default, keeps 10 bits of a float32's 23.
        providers = [(PROVIDER, {"device_id": self.place[1], "use_tf32": 0})]
        try:
            # Without enable_fallback=False, a failed run would move the session to the CPU for good.
            session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
        except Exception as error:
            raise NoCuda(f"CUDA did not start: {error}") from None
        if session.get_providers()[0] != PROVIDER:
            raise NoCuda("CUDA did not start: check the GPU, its driver, and the CUDA and cuDNN libraries.")
        return session


def check_cuda(precision: Precision) -> None:
    """Refuse what cannot work, as far as that shows without a model."""
    if precision == "int8":
        raise NoCuda("int8 runs only on a CPU. For a GPU, export with --precision bf16.")
    if PROVIDER not in onnxruntime.get_available_providers():
        raise NoCuda("this onnxruntime has no CUDA provider. For a GPU, replace it with onnxruntime-gpu[cuda,cudnn].")
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:  # onnxruntime would blame CUDA and cuDNN
        raise NoCuda(
            "there is no NVIDIA driver here. Install one, and start a container with a GPU (--gpus)."
        ) from None
