"""Run a bundle's graph in onnxruntime, on the device that was asked for and on no other."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from t5serve.errors import SetupError
from t5serve.runtime import device as devices
from t5serve.runtime.bundle import GRAPH, Bundle
from t5serve.runtime.layout import lay_out

log = logging.getLogger("t5serve")

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
NO_CUDA_BUILD = "this onnxruntime has no CUDA provider. For a GPU, replace it with onnxruntime-gpu[cuda,cudnn]."
NO_ROWS: Integers = np.empty(0, np.int64)


def tap_names(num_layers: int) -> list[str]:
    """The internal tensors that the graph can return. `hidden_states.i` is the input of layer i."""
    kinds = ("queries", "keys", "values", "hidden_states")
    return [f"{kind}.{layer}" for layer in range(num_layers) for kind in kinds]


def tap_input(name: str) -> str:
    return f"{name}.rows"


class Session:
    def __init__(self, bundle: Bundle, device: str = "auto", threads: int | None = None) -> None:
        """`device` is `auto`, `cpu`, `cuda` or `cuda:N`."""
        self.threads = threads or devices.usable_cpus()
        self._bundle = bundle
        self._session = self._open(device)
        self._session.disable_fallback()  # else a failed run on CUDA moves the session to the CPU for good
        self.provider: str = self._session.get_providers()[0]
        self.tuning = devices.CUDA if self.provider == CUDA_PROVIDER else devices.CPU
        self._no_taps = {tap_input(name): NO_ROWS for name in tap_names(bundle.manifest.architecture.num_layers)}

    def run(
        self,
        texts: Sequence[Integers],
        head_masks: Sequence[Floats | None],
        taps: Mapping[str, Integers],
    ) -> dict[str, Floats]:
        """Encode a batch. Returns `encoding`, [T, d_model] with the texts end to end, and the tapped rows.

        Each text has its own head mask, [layers, heads] or None. `taps` lists rows of T by tap name.
        """
        arch = self._bundle.manifest.architecture
        lengths = [len(text) for text in texts]
        by_text = np.ones((arch.num_layers, len(texts), arch.num_heads, 1), np.float32)
        for index, head_mask in enumerate(head_masks):
            if head_mask is not None:
                by_text[:, index, :, 0] = head_mask
        inputs = {
            "input_ids": np.concatenate(texts),
            "head_mask": by_text.repeat(lengths, axis=1),
            **lay_out(lengths, self.tuning.tiling),
            **self._no_taps,
            **{tap_input(name): rows for name, rows in taps.items()},
        }
        names = ["encoding", *taps]  # only these are copied off the device
        return dict(zip(names, self._session.run(names, inputs), strict=True))

    def _open(self, device: str) -> onnxruntime.InferenceSession:
        if device != "cpu":
            try:
                session = self._open_cuda(int(device.partition(":")[2] or 0))
            except SetupError as error:
                if device != "auto":
                    raise SetupError(f"--device {device} was asked for, but {error}") from None
                log.info("Device: cpu, because %s", error)
            else:
                log.info("Device: cuda, which onnxruntime could start.")
                return session
        try:
            return self._load(CPU_PROVIDER, {})
        except Exception as error:
            raise SetupError(f"onnxruntime cannot load the bundle in {self._bundle.folder}: {error}") from None

    def _open_cuda(self, index: int) -> onnxruntime.InferenceSession:
        if CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise SetupError(NO_CUDA_BUILD)
        onnxruntime.preload_dlls()
        try:
            # TF32, the default, keeps 10 bits of a float32's 23.
            session = self._load(CUDA_PROVIDER, {"device_id": index, "use_tf32": 0})
        except Exception as error:
            raise SetupError(f"CUDA did not start: {error}") from None
        if session.get_providers()[0] != CUDA_PROVIDER:  # onnxruntime falls back without failing
            raise SetupError("CUDA did not start: check the GPU, its driver, and the CUDA and cuDNN libraries.")
        return session

    def _load(self, provider: str, provider_options: dict[str, int]) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 3
        # Between runs the cores belong to tokenizing and serializing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A memory plan holds for one set of shapes, and ours never repeat: the plans would only pile up.
        options.enable_mem_pattern = False
        return onnxruntime.InferenceSession(
            self._bundle.folder / GRAPH,
            options,
            providers=[(provider, provider_options)],
            enable_fallback=False,
        )


def check_device(device: str) -> None:
    """Refuse a device that cannot work, as far as that shows without a model."""
    if device.startswith("cuda") and CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise SetupError(f"--device {device} was asked for, but {NO_CUDA_BUILD}")
