"""The low-rank update of one weight: `W + scale * B @ A`."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from t5serve_export.checkpoint.tensor_files import LazyTensor


@dataclass(frozen=True)
class LowRankUpdate:
    down: LazyTensor  # A: [rank, in]
    up: LazyTensor  # B: [out, rank]
    scale: float
    magnitude: LazyTensor | None = None  # PEFT's DoRA: [out], the length that each row is given afterwards
    transposed: bool = False  # PEFT takes an embedding table as [in, out], and any other weight as [out, in]

    def merged_with(self, base: LazyTensor) -> LazyTensor:
        """The updated weight. It has the update's shape, which the caller compares with the base's."""
        shape = (self.up.shape[0], self.down.shape[1])
        return LazyTensor(shape[::-1] if self.transposed else shape, partial(self._apply, base))

    def _apply(self, base: LazyTensor) -> Tensor:
        weight = base.read().float()
        if self.transposed:
            weight = weight.T
        weight = weight.addmm(self.up.read().float(), self.down.read().float(), alpha=self.scale)
        if self.magnitude is not None:
            weight *= (self.magnitude.read() / weight.norm(dim=1))[:, None]
        if self.transposed:
            weight = weight.T
        return weight.contiguous()


def can_multiply(up: LazyTensor, down: LazyTensor) -> bool:
    return len(up.shape) == len(down.shape) == 2 and up.shape[1] == down.shape[0]
