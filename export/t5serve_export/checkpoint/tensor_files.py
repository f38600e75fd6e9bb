"""Open files of tensors without reading their data, so that a model larger than memory can be exported."""

import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export.checkpoint.repository import first_line


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose shape is known. Each call of `read` gets its data anew, and keeps nothing."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    is_float: bool = True  # else it holds integers, which as weights would be some quantization's codes

    def read_bytes(self) -> bytes:
        """The file that this tensor holds, one byte to a number. GGUF converters turn those numbers into floats."""
        return self.read().to(torch.uint8).numpy().tobytes()


def open_tensors(files: list[Path]) -> dict[str, LazyTensor]:
    """The tensors of all the files, by the names that they have there."""
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= _open_safetensors(file)
            else:
                tensors |= _open_pickle(file)
        except Exception as error:
            raise read_error(file, error) from None
    return tensors


def read_error(file: Path, error: Exception) -> SetupError:
    if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
        return SetupError(
            f"Cannot read the weights in {file}: it holds a pickled {code[1]}, and t5serve runs no pickled code. "
            "Save the tensors alone."
        )
    cause = first_line(error).partition(". ")[0].rstrip(".")
    if isinstance(error, PermissionError):
        return SetupError(f"Cannot read the weights in {file}: {cause}.")
    return SetupError(f"Cannot read the weights in {file}, which may be cut short or of another kind: {cause}.")


def read_metadata(file: Path) -> dict[str, str]:
    if file.suffix != ".safetensors":
        return {}
    with safetensors.safe_open(file, "pt") as opened:
        return opened.metadata() or {}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file. The library's `save_file` would make one that only its owner can read."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    path.write_bytes(safetensors.torch.save(contiguous))


def _open_safetensors(file: Path) -> dict[str, LazyTensor]:
    tensors = {}
    with safetensors.safe_open(file, "pt") as opened:
        for name in opened.offset_keys():
            header = opened.get_slice(name)
            is_float = header.get_dtype().startswith(("F", "BF"))
            tensors[name] = LazyTensor(tuple(header.get_shape()), partial(_read_safetensor, file, name), is_float)
    return tensors


def _read_safetensor(file: Path, name: str) -> Tensor:
    """Read one tensor. The file is mapped for it alone, so that its pages are freed with it."""
    with safetensors.safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor


def _open_pickle(file: Path) -> dict[str, LazyTensor]:
    """Open a file of `torch.save`, running no pickled code. Only a zip file, as since torch 1.6, can be mapped."""
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return _flatten(state)


def _flatten(state: dict[Any, Any], prefix: str = "") -> dict[str, LazyTensor]:
    """The tensors of nested dicts, by their paths. A trainer saves {"state_dict": ..., "epoch": ...}."""
    tensors = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = LazyTensor(tuple(value.shape), value.clone, value.is_floating_point())
        elif isinstance(value, dict):
            tensors |= _flatten(value, f"{prefix}{key}.")
    return tensors
