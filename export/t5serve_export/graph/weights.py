"""How weights are stored: their type in each precision, their layout, and the file that they go to."""

from typing import BinaryIO

import torch
from onnx import TensorProto
from torch import Tensor, nn

from t5serve.bundle.manifest import Precision
from t5serve.errors import SetupError

# The native kernel's linear.h has the same numbers.
PANEL_WIDTH = 16
COLUMN_MULTIPLE = 64

ALIGNMENT = 64  # bytes, a cache line
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float16: TensorProto.FLOAT16,
    torch.int8: TensorProto.INT8,
}


def narrow(weight: Tensor, precision: Precision) -> Tensor:
    """Convert a weight to 16 bits, if the precision says so or if that loses nothing."""
    if precision in HALF_TYPES:
        rounded = weight.to(HALF_TYPES[precision])
        if not all(extreme.isfinite() for extreme in rounded.aminmax()):
            raise SetupError(f"This model has weights that {precision} cannot hold. Use another --precision.")
        return rounded
    if weight.dtype != torch.float32:
        return weight
    for dtype in HALF_TYPES.values():
        if all(torch.equal(part.to(dtype).float(), part) for part in weight.split(1024)):
            return weight.to(dtype)
    return weight


def to_panels(weight: Tensor) -> Tensor:
    """[columns, depth] -> [panels, depth, 16]"""
    padded = nn.functional.pad(weight, (0, 0, 0, -len(weight) % COLUMN_MULTIPLE))
    return torch.unflatten(padded, 0, (-1, PANEL_WIDTH)).transpose(1, 2)


class WeightsFile:
    """A file of ONNX external data. Tensors go straight to it, and the graph keeps only their offsets."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self.initializers: list[TensorProto] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        external_data = {"location": self._name, "offset": self._file.tell(), "length": tensor.nbytes}
        self._file.write(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)

        initializer = TensorProto(name=name, data_type=ONNX_TYPES[tensor.dtype], dims=tensor.shape)
        initializer.data_location = TensorProto.EXTERNAL
        for key, value in external_data.items():
            initializer.external_data.add(key=key, value=str(value))
        self.initializers.append(initializer)
