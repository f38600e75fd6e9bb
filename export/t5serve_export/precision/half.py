"""fp16 and bf16: weights and matrix products in 16 bits, the residual stream and the norms in 32.

T5's residual stream passes 200,000, and fp16 ends at 65,504. So the stream stays wide, and each projection that
writes into it works at a fraction of the true scale, which is restored after the result is widened.
"""

import torch
from torch import Tensor, nn

from t5serve_export.model.encoder import Encoder

HEADROOM = 64  # a power of two, so scaling rounds nothing: updates of up to 4 million fit


class HalfLinear(nn.Module):
    bias: Tensor | None

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, headroom: int | None) -> None:
        """With a `headroom`, the result is float32."""
        super().__init__()
        self.headroom = headroom
        self.weight = nn.Parameter((linear.weight / (headroom or 1)).to(dtype), requires_grad=False)
        self.register_buffer("bias", None if linear.bias is None else (linear.bias / (headroom or 1)).to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if torch.onnx.is_in_onnx_export():
            result = nn.functional.linear(x, self.weight, self.bias)
        else:  # what a GPU does: sum in float32, round once. Most CPUs have no fast 16-bit product.
            bias = None if self.bias is None else self.bias.float()
            result = nn.functional.linear(x.float(), self.weight.float(), bias).to(x.dtype)
        return result if self.headroom is None else result.float() * self.headroom


def halve(encoder: Encoder, dtype: torch.dtype, headroom: int = HEADROOM) -> None:
    encoder.embedding.tokens.to(dtype)
    for name, module in list(encoder.named_modules()):
        if isinstance(module, nn.Linear):
            encoder.set_submodule(name, HalfLinear(module, dtype, headroom if name.endswith(".output") else None))
