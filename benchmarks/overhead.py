"""The time that a short query spends outside the graph, against the last release, in alternating rounds."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np

from benchmarks import report, servers
from benchmarks.corpus import load_corpus
from benchmarks.earlier import LAST_RELEASE, earlier_commit
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.servers import Server
from benchmarks.workloads import Workload
from t5serve.bundle.options import DEFAULT_MODEL

CLOCKED_SERVER = Path(__file__).with_name("clocked_server.py")


def add_clock(server: Server, clock: Path) -> None:
    np.zeros(1).tofile(clock)
    module = server.command.index("-m")
    server.command[module : module + 2] = ["-P", str(CLOCKED_SERVER), str(clock)]


def milliseconds_outside(server: Server, clock: Path, workload: Workload) -> float:
    """The mean for one query, from its first byte sent to its last byte read."""
    time.sleep(0.1)  # the other server's threads stop spinning
    [before] = np.fromfile(clock)
    latencies = server.run(workload).latencies
    [after] = np.fromfile(clock)
    return float(1000 * (sum(latencies) - (after - before)) / len(latencies))


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--rounds", type=click.IntRange(1), default=15, show_default=True)
@click.option("--commit", default=LAST_RELEASE, show_default=True)
def main(model: str, corpus: Path | None, rounds: int, commit: str) -> None:
    checkpoint = checkpoint_of(model)
    workload = Workload("query", [[question] for question in load_corpus(corpus).questions[:96]])
    ours = servers.t5serve("t5serve", bundle_of(checkpoint).folder, "cpu")
    theirs = earlier_commit(commit, commit, checkpoint, "fp32", ["--device", "cpu"])
    times: dict[Server, list[float]] = {ours: [], theirs: []}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for server in times:
            add_clock(server, scratch / server.name)
            stack.enter_context(server.running())
            server.run(workload)
        for number in range(rounds):
            for server in (theirs, ours) if number % 2 else (ours, theirs):
                times[server].append(milliseconds_outside(server, scratch / server.name, workload))

    print(f"{model}, median of {rounds} rounds. {report.hardware()}.")
    for server, found in times.items():
        print(f"{server.name}: {statistics.median(found):.2f} ms outside the graph")
    shares = np.array(times[ours]) / times[theirs]
    print(f"t5serve takes {np.median(shares):.0%} of that time ({shares.min():.0%} to {shares.max():.0%}).")


if __name__ == "__main__":
    main()
