"""Ask NVIDIA's driver for a GPU's name, capability, memory and health, which onnxruntime does not report."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from t5serve.errors import SetupError

COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # the major and the minor


class NoCuda(SetupError):
    """CUDA cannot be used. The message is a clause that follows "because" or "but"."""


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = ctypes.c_int()
        _call("cuInit", 0)
        if _driver().cuDeviceGet(ctypes.byref(self._handle), index):
            raise NoCuda(f"the driver has no GPU number {index}. They count from 0.")

        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        major, minor = map(self._attribute, COMPUTE_CAPABILITY_ATTRIBUTES)
        self.capability = (major, minor)

    def free_memory(self) -> int:
        free, _ = self._memory()
        return free

    def used_memory(self) -> int:
        free, total = self._memory()
        return total - free

    def is_lost(self) -> bool:
        """Whether the GPU has had a fatal error. Their messages vary, but after any of them synchronizing fails."""
        try:
            with self._context():
                _call("cuCtxSynchronize")
        except NoCuda:
            return True
        return False

    def _memory(self) -> tuple[int, int]:
        """The free and the total memory, in bytes."""
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        with self._context():
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Enter the primary context, which onnxruntime uses too."""
        context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._handle)
        _call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))

    def _attribute(self, attribute: int) -> int:
        value = ctypes.c_int()
        _call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self._handle)
        return value.value


def newest_cuda() -> tuple[int, int]:
    """The newest version of CUDA that the driver supports, which nvidia-smi shows too."""
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # onnxruntime would blame CUDA and cuDNN
        raise NoCuda(
            "there is no NVIDIA driver here. Install one, and start a container with a GPU (--gpus)."
        ) from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise NoCuda(f"NVIDIA's driver failed in {function}, with error {status}. See what nvidia-smi says.")
