"""A second start from a local checkpoint, and what mapping the weights costs: `python -m benchmarks.startup`.

The first run exports the model in int8. It needs Linux.
"""

import argparse
import ctypes
import mmap
import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks.earlier import earlier_commit
from benchmarks.models import WIDENED, bundle_of, checkpoint_of
from benchmarks.report import duration, hardware, print_table
from benchmarks.servers import Server
from t5serve import Client, Model
from t5serve.bundle.folder import ENCODER
from t5serve.runtime.arrays import Floats

PROMPT_IDS = [*range(100, 126), 1]  # 27 tokens


def encode_prompt(model: Client | Model) -> tuple[float, Floats]:
    """Encode a prompt that is padded as FLUX's are. Returns the seconds and the encoding."""
    start = time.perf_counter()
    [result] = model.encode(input_ids=PROMPT_IDS, pad_to=512, padding="attended")
    return time.perf_counter() - start, np.asarray(result.encoding)


def measure_servers(servers: list[Server], rounds: int) -> None:
    starts: dict[str, list[float]] = {server.name: [] for server in servers}
    megabytes = {}
    for server in servers:
        with server.running(), Client(f"127.0.0.1:{server.port}") as client:  # the first start
            encode_prompt(client)
            megabytes[server.name] = _anonymous_bytes(server) / 1e6
    for _ in range(rounds):
        for server in servers:
            with server.running():
                starts[server.name].append(server.start_seconds)
    rows = [[name, duration(median(starts[name])), f"{megabytes[name]:.0f} MB"] for name in starts]
    print_table(["Server", "A second start, to ready", "Anonymous memory after a prompt"], rows)


def _anonymous_bytes(server: Server) -> int:
    [process] = [child for child in psutil.Process().children() if child.cmdline()[-1:] == [str(server.port)]]
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def measure_prompts(checkpoint: Path, bundle: Path, rounds: int) -> None:
    weights = bundle / ENCODER.weights
    seconds: dict[str, list[float]] = {"Copied": [], "Mapped": [], "Mapped, after the pages were dropped": []}
    copied_times, mapped_times, dropped_times = seconds.values()
    with Model(bundle) as copied, Model(checkpoint, precision="int8") as mapped:
        _, expected = encode_prompt(copied)
        encode_prompt(mapped)
        for _ in range(3 * rounds):
            copied_times.append(encode_prompt(copied)[0])
            mapped_times.append(encode_prompt(mapped)[0])
        read_before = psutil.Process().io_counters().read_bytes
        for _ in range(rounds):
            _drop_pages(weights)
            elapsed, encoding = encode_prompt(mapped)
            dropped_times.append(elapsed)
            if not np.array_equal(encoding, expected):
                sys.exit("After the pages were dropped, the encoding differs from that of the copied weights.")
        read = (psutil.Process().io_counters().read_bytes - read_before) / rounds
    print_table(["Weights", "A prompt"], [[name, duration(median(times))] for name, times in seconds.items()])
    print(f"\nThe weights are {weights.stat().st_size / 1e9:.2f} GB. After a drop, {read / 1e9:.2f} GB were read.")


def _drop_pages(path: Path) -> None:
    """Do what the system does when memory is short: unmap the file's pages from this process, and evict them."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path == str(path.resolve()):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=WIDENED, help="A folder or a model on the Hub. Default: the widened model.")
    parser.add_argument("--against", metavar="COMMIT", help="Also start this commit's server.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    checkpoint = checkpoint_of(options.model)
    bundle = bundle_of(checkpoint, "int8")
    command = [sys.executable, "-m", "t5serve", "serve", str(checkpoint), "--precision", "int8"]
    command += ["--cache-dir", str(bundle.folder.parent), "--port"]
    servers = [Server("t5serve", command)]
    if options.against:
        servers.append(earlier_commit(options.against, options.against, checkpoint, "int8", []))
    print(hardware())
    measure_servers(servers, options.rounds)
    measure_prompts(checkpoint, bundle.folder, options.rounds)


if __name__ == "__main__":
    main()
