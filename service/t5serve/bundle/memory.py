"""How much memory this process may use. Past that, Linux kills it with no message, so weights are measured first."""

import math
import resource
from pathlib import Path

import psutil

from t5serve.errors import SetupError

# By the controller that /proc/self/cgroup names: the folder of its groups, and the file with a group's limit.
CGROUP_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}  # v2, v1


def check_weights_fit(weights: Path, size: int, *, mapped: bool) -> None:
    """Refuse a file of weights that would not fit beside what the process already holds."""
    usage = psutil.Process().memory_info()
    limits_and_usage = [(_ulimit(resource.RLIMIT_AS), usage.vms)]
    if not mapped:
        # The pages of mapped files are left out, since the system takes them back. Only Linux reports these two.
        anonymous = usage.rss - getattr(usage, "shared", 0)
        data = getattr(usage, "data", anonymous)
        limits_and_usage += [(_physical_limit(), anonymous), (_ulimit(resource.RLIMIT_DATA), data)]

    for limit, used in limits_and_usage:
        room = max(limit - used, 0)
        if size > room:
            raise SetupError(
                f"{weights} needs {gigabytes(size)} of memory. This process may use {gigabytes(limit)}, and has "
                f"{gigabytes(room)} of that left. Export the model with a smaller --precision: bf16 or int8."
            )


def memory_limit() -> float:
    """The bytes that this process may use: the least of its physical limit and any ulimit."""
    return min(_physical_limit(), _ulimit(resource.RLIMIT_AS), _ulimit(resource.RLIMIT_DATA))


def _physical_limit() -> float:
    """The machine's memory and swap, or the limit of a container or a cluster's job."""
    machine: int = psutil.virtual_memory().total + psutil.swap_memory().total
    return min([machine, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def _ulimit(kind: int) -> float:
    soft, _ = resource.getrlimit(kind)
    return math.inf if soft == resource.RLIM_INFINITY else soft


def cgroup_limits(membership: Path, mount: Path) -> list[int]:
    """The memory limits of this process's cgroup and its parents. Slurm and systemd set theirs higher up."""
    if not membership.exists():
        return []
    files = []
    for line in membership.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in CGROUP_LIMITS:
            root, name = CGROUP_LIMITS[controller]
            group = Path(path.lstrip("/"))
            files += [mount / root / folder / name for folder in (group, *group.parents)]
    values = [file.read_text().strip() for file in files if file.exists()]
    return [int(value) for value in values if value != "max"]


def gigabytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB"
