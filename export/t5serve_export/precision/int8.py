"""int8: the weights' products in integers, with one scale for each token and one for each output channel.

A token's scale comes from that token alone, so no result depends on its batch. All else stays in float32.
"""

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from t5serve_export.model.encoder import Encoder

TINY = 1e-20  # keeps the scale of an all-zero row above zero


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] -> integers [in, out] and scales [out].

    An x86 CPU without VNNI adds each two neighbouring products in 16 bits, and saturates. With inputs of up to
    255 that is safe while the two weights sum to at most 128: a finer step than halving every weight's range.
    """
    pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(dim=2)
    scale = torch.maximum(weight.abs().amax(dim=1), pairs.abs().amax(dim=1)).clamp(min=TINY) / 127
    return (weight.T / scale).round().to(torch.int8).contiguous(), scale


class Int8Linear(nn.Module):
    """For tracing only: it is made of onnxruntime's operators."""

    weight: Tensor
    scale: Tensor
    zero: Tensor

    def __init__(self, linear: nn.Linear, *, signed: bool) -> None:
        """An input that is never negative has all 256 levels for its positive side."""
        super().__init__()
        self.signed, self.bias = signed, linear.bias
        weight, scale = quantize_weight(linear.weight)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale)
        self.register_buffer("zero", torch.tensor(128 if signed else 0, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        peak = torch.maximum(x.amax(dim=1), -x.amin(dim=1)) if self.signed else x.amax(dim=1)
        step = peak / (127 if self.signed else 255) + TINY  # [T]
        inputs = (x, step, self.zero.expand(x.shape[0]))
        levels = symbolic("::QuantizeLinear", inputs, {"axis": 0}, dtype=torch.uint8, shape=x.shape)
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (levels, self.weight, step[:, None], self.scale, self.zero),
            dtype=torch.float32,
            shape=(x.shape[0], self.weight.shape[1]),
            version=1,
        )
        return product if self.bias is None else product + self.bias


def quantize(encoder: Encoder) -> None:
    after_relu = encoder.arch.activation == "relu" and not encoder.arch.gated
    for name, module in list(encoder.named_modules()):
        if isinstance(module, nn.Linear):
            signed = not (after_relu and name.endswith("feed_forward.output"))
            encoder.set_submodule(name, Int8Linear(module, signed=signed))
