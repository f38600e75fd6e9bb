"""The CPU: its kernels and its batches."""

import logging
import math

import joblib
import onnxruntime

from t5serve.bundle.manifest import Precision
from t5serve.errors import SetupError
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.kernels import Kernels, build, usable_kernels
from t5serve.runtime.layout import Tiling
from t5serve.runtime.options import DeviceOptions

log = logging.getLogger("t5serve")

# A core is at its full rate from a few hundred rows on, and larger batches only fall out of its caches.
BATCH_TOKENS = 768
THREADS_PER_BATCH = 4
STOCK_TILING = Tiling(max_untiled=512, tile_size=128, key_multiple=1)


class Cpu(Device):
    provider = "CPUExecutionProvider"
    memory_device = ("cpu", 0)
    arena = "cpu:0"

    def __init__(self, options: DeviceOptions) -> None:
        self.threads = options.threads or joblib.cpu_count()  # it honours affinity and a container's quota
        self.kernels = _choose_kernels(options)
        if self.kernels is None:
            self.tuning = Tuning(options.max_batch_tokens or BATCH_TOKENS, 1, STOCK_TILING)
        else:
            self.tuning = native_tuning(self.threads, options.max_batch_tokens)

    def arithmetic(self, precision: Precision) -> Precision:
        return "fp32"

    def load(self, model: bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        try:
            return onnxruntime.InferenceSession(model, options, [self.provider], enable_fallback=False)
        except Exception as error:
            hint = f"If t5serve's source has changed since it was installed, run: python {build.__file__}"
            raise SetupError(f"onnxruntime cannot load the graph: {error} {hint}") from None


def native_tuning(threads: int, max_batch_tokens: int | None) -> Tuning:
    """The batches' size and number. Several at once are faster, since one batch's threads wait after every operator.

    With two or more, one also runs while the next is prepared.
    """
    num_batches = min(threads, max(2, threads // THREADS_PER_BATCH))
    tokens = BATCH_TOKENS * math.ceil(threads / num_batches / 2)
    return Tuning(max_batch_tokens or tokens, num_batches, tiling=None)


def _choose_kernels(options: DeviceOptions) -> Kernels | None:
    if options.kernels == "stock":
        return None
    usable = usable_kernels()
    if not usable:
        log.warning(
            "The native kernels were not built, so the slower stock operators run, with all weights in fp32. "
            "Install a C++ compiler, and then t5serve again."
        )
        return None
    return usable[0]
