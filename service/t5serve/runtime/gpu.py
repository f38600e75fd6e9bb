"""What NVIDIA's driver says of a GPU. onnxruntime tells none of this."""

import ctypes
import sys

from t5serve.errors import SetupError

COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # the major and the minor


class NoCuda(SetupError):
    """Its message says why, in the middle of a sentence."""


class Gpu:
    def __init__(self, index: int) -> None:
        try:
            self._driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        except OSError:  # onnxruntime would blame CUDA and cuDNN
            raise NoCuda(
                "there is no NVIDIA driver here. Install one, and start a container with a GPU (--gpus)."
            ) from None
        self.index = index
        self._handle = ctypes.c_int()
        self._call("cuInit", 0)
        if self._driver.cuDeviceGet(ctypes.byref(self._handle), index):
            raise NoCuda(f"the driver has no GPU number {index}. They count from 0.")

        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        major, minor = map(self._attribute, COMPUTE_CAPABILITY_ATTRIBUTES)
        self.capability = (major, minor)

    def free_memory(self) -> int:
        free, _ = self._memory()
        return free

    def used_memory(self) -> int:
        free, total = self._memory()
        return total - free

    def _memory(self) -> tuple[int, int]:
        """In bytes. The driver needs a context for this, and onnxruntime uses the same one."""
        context = ctypes.c_void_p()
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._handle)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
        return free.value, total.value

    def _attribute(self, attribute: int) -> int:
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self._handle)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise NoCuda(f"NVIDIA's driver failed in {function}, with error {status}. See what nvidia-smi says.")
