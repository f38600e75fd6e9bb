"""Import the custom node with no ComfyUI: its modules are mocks, but for the few parts that the node's logic needs."""

import importlib
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil

MOCKED = [
    "comfy",
    "comfy.model_management",
    "comfy.sd",
    "comfy.supported_models_base",
    "comfy.text_encoders",
    "comfy.text_encoders.hydit",
    "comfy.text_encoders.t5",
    "comfy.utils",
    "comfy_execution",
    "comfy_execution.utils",
    "folder_paths",
    "server",
]


class Cancelled(BaseException):
    """As ComfyUI's InterruptProcessingException is."""


class Clip:
    def load_model(self):
        return self.patcher


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def imported_node(folder):
    """Yields the node's package. `folder` stands for models/text_encoders, and for ComfyUI's user folder."""
    mocks = {name: MagicMock() for name in MOCKED}
    cancel = threading.Event()

    def raise_if_cancelled():
        if cancel.is_set():
            cancel.clear()
            raise Cancelled

    mocks["comfy"].sd.CLIP = Clip
    mocks["comfy.model_management"].throw_exception_if_processing_interrupted = raise_if_cancelled
    mocks["folder_paths"].get_full_path_or_raise = lambda _, name: str(Path(folder, name))
    mocks["folder_paths"].get_user_directory = lambda: str(folder)
    path_before = list(sys.path)
    sys.modules.update(mocks)
    package = importlib.import_module("comfyui")
    try:
        yield SimpleNamespace(
            **vars(package),
            cancel=cancel,
            progress_text=mocks["server"].PromptServer.instance.send_progress_text,
            progress_bar=mocks["comfy"].utils.ProgressBar.return_value.update_absolute,
        )
    finally:
        package.local_server.stop()
        sys.path[:] = path_before
        for name in [name for name in sys.modules if name in mocks or name.partition(".")[0] == "comfyui"]:
            del sys.modules[name]
