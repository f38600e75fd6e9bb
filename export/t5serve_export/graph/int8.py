"""int8: both sides of a linear layer's product are rounded to 8 bits, after two steps that leave the product the same.

    x @ W  =  (x * smoothing) H  @  H (W / smoothing)

`smoothing` evens out channels that are always large, as SmoothQuant does. H is a Hadamard matrix, which spreads an
outlier over 128 numbers, as QuaRot does. The weights take their steps here, and the inputs theirs in the kernel.
"""

import torch
from torch import Tensor, nn

from t5serve_export.graph.weights import COLUMN_MULTIPLE, PANEL_WIDTH

# The native kernel's rounding.h has the same numbers.
ROTATION_DEPTH = 128
SCALE_DEPTH = 256

# A channel that is quiet on the calibration's texts may be loud on others, so it counts as this share of the mean.
MIN_INPUT_SIZE = 0.3
MIN_WEIGHT_SIZE = 0.05
COLUMNS_AT_ONCE = 16 * COLUMN_MULTIPLE  # a whole layer can take gigabytes in float32


def hadamard(size: int) -> Tensor:
    """Sylvester's Hadamard matrix, of ones and minus ones. Its square is `size` times the identity."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def round_to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate and round [rows, parts * 256]. Returns levels, [rows, parts, 256], and scales, [rows, parts, 1]."""
    rotated = torch.unflatten(rows, 1, (-1, ROTATION_DEPTH)) @ hadamard(ROTATION_DEPTH)
    parts = rotated.reshape(len(rows), rows.shape[1] // SCALE_DEPTH, SCALE_DEPTH)
    scales = parts.abs().amax(dim=2, keepdim=True) / 127 + 1e-30
    return (parts * (1 / scales)).round().to(torch.int8), scales


def choose_smoothing(weight: Tensor, input_sizes: Tensor) -> Tensor:
    """A factor for each input channel, after which its inputs and its weights are equally large. [parts * 256]"""
    squares = sum(columns.float().square().sum(dim=0) for columns in weight.split(COLUMNS_AT_ONCE))
    weight_sizes = _relative(torch.as_tensor(squares).sqrt()).clamp(min=MIN_WEIGHT_SIZE)
    smoothing = (weight_sizes / _relative(input_sizes).clamp(min=MIN_INPUT_SIZE)).sqrt()
    return nn.functional.pad(smoothing, (0, -len(smoothing) % SCALE_DEPTH), value=1)


def _relative(sizes: Tensor) -> Tensor:
    return sizes / sizes.mean().clamp(min=1e-30)


def to_int8_panels(weight: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [columns, depth] to levels, [panels, parts, 64, 16, 4], and scales, [panels, parts, 1, 16, 1].

    Four neighbouring depths lie side by side, for the instruction that multiplies them at once.
    """
    all_levels = []
    all_scales = []
    for columns in weight.split(COLUMNS_AT_ONCE):
        padding = (0, len(smoothing) - columns.shape[1], 0, -len(columns) % COLUMN_MULTIPLE)
        levels, scales = round_to_int8(nn.functional.pad(columns.float(), padding) / smoothing)
        all_levels.append(_by_panel(torch.unflatten(levels, 2, (-1, 4))))
        all_scales.append(_by_panel(scales[..., None] / ROTATION_DEPTH))  # neither side's H is normalized
    return torch.cat(all_levels), torch.cat(all_scales)


def _by_panel(tensor: Tensor) -> Tensor:
    """[columns, parts, groups, depths] -> [panels, parts, groups, 16, depths]"""
    return torch.unflatten(tensor, 0, (-1, PANEL_WIDTH)).permute(0, 2, 3, 1, 4)
