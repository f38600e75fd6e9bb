"""Time `Model` against HTTP, the file job against its peers, and its --update. Measure the job's memory."""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.parquet
from transformers import AutoTokenizer

from benchmarks import servers
from benchmarks.corpus import WORDS, Corpus, load_corpus
from benchmarks.earlier import LAST_RELEASE, T5SERVE, variables_for
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.report import Runs, duration, hardware, print_table, speed_up, typical
from benchmarks.servers import Run
from benchmarks.workloads import LONGEST_TOKENS, PEER_MAX_TOKENS, Workload, make_workloads
from t5serve import Model
from t5serve.bundle.options import DEFAULT_MODEL

JOB = "t5serve encode"
TOLERANCE = 1e-4
NUM_PARAGRAPHS = 128
BULK_REQUEST = 32
SCRIPT_BATCH_SIZES = (32, 4)  # the library's default, and one that pads less and so is faster on a CPU
NUM_AGAINST_RELEASE = 400
CHANGED_ONE_IN = 100
MEMORY_COUNTS = (10_000, 100_000)
MODEL_OPTIONS: dict[str, Any] = {
    "embedding": {"pooling": "mean"},
    "encoding": {},
    "attentions": {"output_attentions": True},
}

# What one would write without t5serve. It prints the seconds that it took once the model was loaded.
SCRIPT = """
import sys, time, pandas
from sentence_transformers import SentenceTransformer

checkpoint, source, output, batch_size = sys.argv[1:]
model = SentenceTransformer(checkpoint, device="cpu")
start = time.perf_counter()
table = pandas.read_csv(source)
table["embedding"] = list(model.encode(list(table.pop("text")), batch_size=int(batch_size)))
table.to_parquet(output)
print(time.perf_counter() - start)
"""


def alternate(contenders: dict[str, Callable[[], Run]], rounds: int) -> Runs:
    """Runs each in turn, and checks that all give the same numbers."""
    runs: Runs = defaultdict(list)
    for number in range(rounds):
        arrays = []
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            time.sleep(0.2)  # the last one's threads stop spinning
            run = contenders[name]()
            arrays.append(np.concatenate([array.ravel() for array in run.arrays]))
            runs[name].append(Run(run.seconds, run.latencies, []))
        if not np.ptp(arrays, axis=0).max() <= TOLERANCE:
            sys.exit(f"The results differ by more than {TOLERANCE}: the timings would mean nothing.")
    return runs


def run_model(model: Model, workload: Workload) -> Run:
    encode = partial(model.encode, **MODEL_OPTIONS[workload.output])
    with ThreadPoolExecutor(workload.clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(encode, workload.requests))
        seconds = time.perf_counter() - start
    return Run(seconds, [], [getattr(result, workload.output) for reply in replies for result in reply])


def compare_model(checkpoint: Path, corpus: Corpus, rounds: int) -> None:
    bundle = bundle_of(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, model_max_length=sys.maxsize)
    server = servers.t5serve("HTTP", bundle.folder, "cpu", "--max-length", str(LONGEST_TOKENS))
    rows = []
    with server.running(), Model(bundle.folder, device="cpu", max_length=LONGEST_TOKENS) as model:
        for workload in make_workloads(corpus, tokenizer, bundle.manifest):
            contenders: dict[str, Callable[[], Run]] = {
                "Model": partial(run_model, model, workload),
                "HTTP": partial(server.run, workload),
            }
            alternate(contenders, 1)  # first runs pay for memory that later ones reuse
            runs = alternate(contenders, rounds)
            times = [duration(typical(runs[name])) for name in contenders]
            rows.append([workload.name, *times, speed_up(runs["Model"], runs["HTTP"])])
    print_table(["Workload", "Model", "HTTP", "Model against HTTP"], rows)


def write_csv(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows((f"record-{number}", text) for number, text in enumerate(texts))
    return path


def job_command(model: Path, source: Path, output: Path, mode: str = "--overwrite") -> list[str | Path]:
    options = ["--device", "cpu", "--pooling", "mean", mode]
    return [*T5SERVE, "encode", source, "--output", output, "--model", model, *options]


def time_command(command: list[str | Path], variables: dict[str, str] | None = None) -> tuple[float, str]:
    """Its seconds, and what it printed."""
    environment = os.environ | servers.NO_TELEMETRY | (variables or {})
    start = time.perf_counter()
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - start, result.stdout


def read_embeddings(path: Path) -> list[Any]:
    return list(pyarrow.parquet.read_table(path)["embedding"].to_numpy())


def compare_job(checkpoint: Path, corpus: Corpus, rounds: int, folder: Path) -> None:
    """A run's `seconds` leave its start-up out, and its one latency is the whole command's."""
    bundle = bundle_of(checkpoint).folder
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, model_max_length=sys.maxsize)
    texts = [text for text in corpus.paragraphs[:NUM_PARAGRAPHS] if len(tokenizer(text).input_ids) <= PEER_MAX_TOKENS]
    source = write_csv(folder / "input.csv", texts)
    one_word = write_csv(folder / "word.csv", ["word"])
    output = folder / "output.parquet"

    def run_job() -> Run:
        start_up, _ = time_command(job_command(bundle, one_word, output))
        seconds, _ = time_command(job_command(bundle, source, output))
        return Run(seconds - start_up, [seconds], read_embeddings(output))

    def run_script(batch_size: int) -> Run:
        seconds, printed = time_command([sys.executable, "-c", SCRIPT, checkpoint, source, output, str(batch_size)])
        return Run(float(printed), [seconds], read_embeddings(output))

    bulk = Workload("bulk", [texts[start : start + BULK_REQUEST] for start in range(0, len(texts), BULK_REQUEST)])
    server = servers.t5serve("HTTP", bundle, "cpu")
    contenders: dict[str, Callable[[], Run]] = {
        JOB: run_job,
        f"HTTP, requests of {BULK_REQUEST}": lambda: replace(server.run(bulk), latencies=[]),
    }
    for batch_size in SCRIPT_BATCH_SIZES:
        contenders[f"sentence-transformers, batches of {batch_size}"] = partial(run_script, batch_size)
    with server.running():
        server.run(Workload("warm-up", bulk.requests[:1]))
        print_job_table(f"{len(texts)} paragraphs", alternate(contenders, rounds))


def print_job_table(title: str, runs: Runs) -> None:
    def whole_commands(name: str) -> list[Run]:
        return [Run(run.latencies[0], [], []) for run in runs[name]]

    rows = []
    for name, theirs in runs.items():
        row = [name, duration(typical(theirs)), speed_up(runs[JOB], theirs)]
        if theirs[0].latencies:
            row += [duration(typical(whole_commands(name))), speed_up(whole_commands(JOB), whole_commands(name))]
        else:
            row += ["", ""]
        rows.append(row)
    print_table([title, "After start-up", "The job against it", "Whole command", "The job against it"], rows)


def distinct(texts: Iterable[str], count: int) -> list[str]:
    """The job finds a result by its text, so a text that is repeated could make an update look quicker than it is."""
    return [f"{number} {text}" for number, text in enumerate(islice(cycle(texts), count))]


def compare_release(checkpoint: Path, corpus: Corpus, rounds: int, outputs: Iterable[str], folder: Path) -> None:
    """Whole commands. Each exports the checkpoint into its own cache, before the clock runs."""
    source = write_csv(folder / "input.csv", distinct(corpus.paragraphs, NUM_AGAINST_RELEASE))
    contenders = {"today": {}, LAST_RELEASE: variables_for(LAST_RELEASE)}
    for variables in contenders.values():
        time_command([*T5SERVE, "export", checkpoint], variables)
    rows = []
    for output in outputs:
        runs: Runs = defaultdict(list)
        for number in range(rounds):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                command = job_command(checkpoint, source, folder / f"{name}-{number}.{output}")
                runs[name].append(Run(time_command(command, contenders[name])[0], [], []))
        times = [duration(typical(runs[name])) for name in contenders]
        rows.append([output, *times, speed_up(runs["today"], runs[LAST_RELEASE])])
    print_table([f"{NUM_AGAINST_RELEASE} paragraphs", "Today", LAST_RELEASE, "Today against it"], rows)


def measure_update(checkpoint: Path, corpus: Corpus, count: int, outputs: Iterable[str], folder: Path) -> None:
    """Whole commands, once each."""
    bundle = bundle_of(checkpoint).folder
    texts = distinct(corpus.paragraphs, count)
    changed = [f"Changed: {text}" if number % CHANGED_ONE_IN == 0 else text for number, text in enumerate(texts)]
    rows = []
    for output in outputs:
        path = folder / f"updated.{output}"
        first, _ = time_command(job_command(bundle, write_csv(folder / "input.csv", texts), path))
        update, _ = time_command(job_command(bundle, write_csv(folder / "input.csv", changed), path, "--update"))
        rows.append([output, duration(first), duration(update), f"{update / first:.1%}"])
    print_table([f"{count:,} paragraphs", "First run", "--update, with 1% changed", "Share"], rows)


def peak_megabytes(command: list[str | Path]) -> float:
    """From Linux's own record of the peak. The one in `getrusage` would include this process's."""
    kilobytes = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                kilobytes = int(found[1])
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"This failed: {command}")
    return kilobytes * 1024 / 1e6


def measure_memory(checkpoint: Path, outputs: Iterable[str], folder: Path) -> None:
    bundle = bundle_of(checkpoint).folder
    rows = []
    for output in outputs:
        peaks = []
        for count in MEMORY_COUNTS:
            source = write_csv(folder / "input.csv", distinct(WORDS, count))
            peaks.append(peak_megabytes(job_command(bundle, source, folder / f"{count}.{output}")))
        rows.append([output, *(f"{peak:.0f} MB" for peak in peaks), f"{peaks[-1] / peaks[0] - 1:+.0%}"])
    print_table(["Peak memory", *(f"{count:,} records" for count in MEMORY_COUNTS), "Growth"], rows)


PARTS = ("model", "job", "release", "update", "memory")
OUTPUTS = ("parquet", "h5", "folder")


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Only this one.")
@click.option(
    "--output", "outputs", type=click.Choice(OUTPUTS), multiple=True, default=OUTPUTS, help="For the last three."
)
@click.option("--paragraphs", type=click.IntRange(1), default=10_000, show_default=True, help="For update.")
def main(
    model: str, corpus: Path | None, rounds: int, parts: tuple[str, ...], outputs: tuple[str, ...], paragraphs: int
) -> None:
    checkpoint = checkpoint_of(model)
    texts = load_corpus(corpus)
    print(f"{model} on the CPU, {texts.name}, median of {rounds} rounds.\n{hardware()}.")
    with tempfile.TemporaryDirectory() as folder:
        if "model" in parts:
            compare_model(checkpoint, texts, rounds)
        if "job" in parts:
            compare_job(checkpoint, texts, rounds, Path(folder))
        if "release" in parts:
            compare_release(checkpoint, texts, rounds, outputs, Path(folder))
        if "update" in parts:
            measure_update(checkpoint, texts, paragraphs, outputs, Path(folder))
        if "memory" in parts:
            measure_memory(checkpoint, outputs, Path(folder))


if __name__ == "__main__":
    main()
