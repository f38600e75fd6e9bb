"""What suits each kind of device, and how much of the CPU this process may use."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from t5serve.runtime.layout import Tiling


@dataclass(frozen=True)
class Tuning:
    max_batch_tokens: int
    num_bulk_batches: int  # how many may run at once, beside one of small requests
    pads: bool  # whether attention pads a batch to its longest text
    tiling: Tiling

    @property
    def max_express_tokens(self) -> float:
        """A request of up to this much work is small."""
        return self.max_batch_tokens / 3


# A CPU is at its full rate from a few hundred rows on, and larger batches only fall out of its caches.
STOCK_CPU = Tuning(768, num_bulk_batches=1, pads=True, tiling=Tiling(max_untiled=512, tile_size=128, length_multiple=1))
# A GPU wants large batches. Its fused kernels take a bias only at multiples of 8 or 16 keys, and cuDNN plans
# anew for every shape. These figures follow from onnxruntime's source; they have not been tuned on a GPU.
CUDA = Tuning(16384, num_bulk_batches=1, pads=True, tiling=Tiling(max_untiled=1024, tile_size=1024, length_multiple=32))


def usable_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs in this process's affinity, capped by its container's quota, which onnxruntime ignores."""
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return min(cpus, math.ceil(int(quota) / int(period)))
    return cpus
