"""Print the measurements as Markdown."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.servers import Run
from t5serve.runtime.cpu import usable_cpus

Runs = dict[str, list[Run]]  # by contender, one for each round


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    flags = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8") if f" {flag} " in cpuinfo]
    versions = ", ".join(f"{package} {version(package)}" for package in ("onnxruntime", "torch", "transformers"))
    return f"{usable_cpus()} CPUs of {name[1] if name else platform.processor()} ({', '.join(flags)}); {versions}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def typical(runs: list[Run]) -> float:
    return median(run.seconds for run in runs)


def speed_up(ours: list[Run], theirs: list[Run]) -> str:
    """Round by round, so that a machine that drifts moves both sides: the median, and the range."""
    ratios = [other.seconds / run.seconds for run, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_servers(results: dict[str, Runs], names: list[str], peers: list[str]) -> None:
    rows = []
    for workload, runs in results.items():
        fastest = min((runs[name] for name in peers if name in runs), key=typical)
        cells = []
        for name in names:
            if name not in runs:
                cells.append("not offered")
                continue
            p50, p99 = np.percentile([latency for run in runs[name] for latency in run.latencies], [50, 99])
            cells.append(f"{duration(typical(runs[name]))} ({duration(p50)}, {duration(p99)})")
        rows.append([workload, *cells, speed_up(runs["t5serve"], fastest)])
    print_table(["Workload: total (p50, p99)", *names, "t5serve against the faster peer"], rows)
