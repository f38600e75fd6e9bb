"""Time t5serve and its peers in alternating rounds of one run, and check that they give the same numbers."""

import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import numpy as np
from transformers import AutoTokenizer

from benchmarks import report, servers
from benchmarks.corpus import load_corpus
from benchmarks.earlier import LAST_RELEASE, earlier_commit
from benchmarks.libraries import LIBRARIES, Library
from benchmarks.llama_cpp import llama_cpp
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.peak import PeakMeter, count_flops
from benchmarks.seeded import SIZES
from benchmarks.servers import Run, Server
from benchmarks.workloads import LONGEST_TOKENS, Workload, make_workloads
from t5serve.bundle.manifest import Precision
from t5serve.bundle.options import DEFAULT_MODEL
from t5serve_export.verify.bounds import cosines

Contender = Server | Library
OURS = "t5serve"
INT8_PEERS = ("quantize_dynamic", "llama.cpp Q8_0")
EXISTING = click.Path(exists=True, path_type=Path)


@dataclass(frozen=True)
class Options:
    model: str
    corpus: Path | None
    device: str
    rounds: int
    workload: tuple[str, ...]
    also: tuple[Precision, ...]
    commit: str | None
    plain: bool
    llama_server: Path | None
    infinity: Path | None
    infinity_onnx: Path | None
    library: tuple[str, ...]


@click.command(help=__doc__)
@click.option(
    "--model", default=DEFAULT_MODEL, show_default=True, help=f"Also {' or '.join(SIZES)}: two seeded layers."
)
@click.option("--corpus", type=EXISTING, help="A file in SQuAD's format.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--workload", multiple=True, help="Only this one; may be repeated.")
@click.option("--also", type=click.Choice(["int8", "fp16", "bf16"]), multiple=True, help="Add this precision.")
@click.option("--commit", is_flag=False, flag_value=LAST_RELEASE, help="Add the last release, or a commit after it.")
@click.option("--plain/--no-plain", default=True, help="Add FastAPI around transformers.  [default: plain]")
@click.option("--llama-server", type=EXISTING, help="Add llama.cpp, by the path of this program.")
@click.option("--infinity", type=EXISTING, help="Add Infinity, by the path of infinity_emb.")
@click.option("--infinity-onnx", type=EXISTING, help="Run Infinity's ONNX engine, on this folder's stock export.")
@click.option("--library", type=click.Choice(LIBRARIES), multiple=True, help="Add this, in process.")
def main(**given: Any) -> None:
    options = Options(**given)
    checkpoint = checkpoint_of(options.model)
    corpus = load_corpus(options.corpus)
    manifest = bundle_of(checkpoint).manifest
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, model_max_length=sys.maxsize)
    offered = {workload.name: workload for workload in make_workloads(corpus, tokenizer, manifest)}
    if unknown := set(options.workload) - offered.keys():
        raise click.BadParameter(f"{unknown.pop()} is none of: {', '.join(offered)}", param_hint="--workload")
    workloads = [offered[name] for name in options.workload or offered]

    results: dict[str, report.Runs] = defaultdict(lambda: defaultdict(list))
    peaks = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peak_meter = PeakMeter(scratch)
        contenders = make_contenders(options, checkpoint, scratch)
        for contender in contenders:
            stack.enter_context(contender.running())
            warm_up(contender, corpus.questions[0], workloads)
        for number in range(options.rounds):
            peaks.append(peak_meter.measure())
            for workload in workloads:
                click.echo(f"Round {number + 1} of {options.rounds}: {workload.name}", err=True)
                in_turn = contenders[::-1] if number % 2 else contenders
                for name, run in run_round(workload, in_turn).items():
                    results[workload.name][name].append(run)

        print(f"\n{options.model} on {options.device}, {corpus.name}, median of {options.rounds} rounds.")
        print(f"{report.hardware()}.")
        report.print_times(results, [contender.name for contender in contenders])
        report.print_ratios(results, pairs_to_compare(options, contenders))
        report.print_errors(results, [contender.name for contender in contenders[1:]])
        report.print_footprints([contender for contender in contenders if isinstance(contender, Server)])
    if "bulk" in results and options.device == "cpu":
        lengths = [len(ids) for ids in tokenizer(offered["bulk"].texts).input_ids]
        report.print_share_of_peak(results["bulk"], count_flops(manifest.architecture, lengths), peaks)


def make_contenders(options: Options, checkpoint: Path, scratch: Path) -> list[Contender]:
    contenders: list[Contender] = []
    flags = ["--max-length", str(LONGEST_TOKENS)]
    precisions: list[Precision] = ["fp32", *options.also]
    for precision in precisions:
        bundle = bundle_of(checkpoint, precision).folder
        versions = [servers.t5serve(in_precision(OURS, precision), bundle, options.device, *flags)]
        if options.commit:
            name = in_precision(options.commit, precision)
            earlier_flags = [*flags, "--device", options.device]
            versions.append(earlier_commit(name, options.commit, checkpoint, precision, earlier_flags))
        for version in versions:
            if precision != "fp32":
                version.tolerance = None  # its error is printed
            contenders.append(version)
    if options.plain:
        contenders.append(servers.plain(checkpoint, options.device))
    if options.llama_server:
        contenders.append(llama_cpp(options.llama_server, checkpoint, scratch))
        if "int8" in options.also:
            contenders.append(llama_cpp(options.llama_server, checkpoint, scratch, int8=True))
    if options.infinity and options.infinity_onnx:
        contenders.append(servers.infinity(options.infinity, options.infinity_onnx, options.device, "optimum"))
    elif options.infinity:
        contenders.append(servers.infinity(options.infinity, checkpoint, options.device, "torch"))
    return contenders + [Library(name, checkpoint) for name in options.library]


def in_precision(name: str, precision: Precision) -> str:
    return name if precision == "fp32" else f"{name} {precision}"


def pairs_to_compare(options: Options, contenders: list[Contender]) -> list[tuple[str, str]]:
    pairs = []
    for contender in contenders[1:]:
        if contender.tolerance is not None:
            pairs.append((OURS, contender.name))
        elif contender.name in INT8_PEERS and "int8" in options.also:
            pairs.append((in_precision(OURS, "int8"), contender.name))
    for precision in options.also:
        pairs.append((in_precision(OURS, precision), OURS))
        if options.commit:
            pairs.append((in_precision(OURS, precision), in_precision(options.commit, precision)))
    return pairs


def warm_up(contender: Contender, question: str, workloads: list[Workload]) -> None:
    """First runs pay for memory that later ones reuse."""
    if isinstance(contender, Server):
        contender.run(Workload("first query", [[question]]))
        contender.memory_at_rest = contender.memory()[0]
    for workload in filter(contender.offers, workloads):
        contender.run(replace(workload, requests=workload.requests[: 1 + len(workload.requests) // 8]))


def run_round(workload: Workload, contenders: list[Contender]) -> dict[str, Run]:
    taking_part = [contender for contender in contenders if contender.offers(workload)]
    runs = {}
    for contender in taking_part:
        time.sleep(0.3)  # the last one's threads stop spinning
        runs[contender.name] = contender.run(workload)
    for contender in taking_part:
        check_agreement(contender, runs[contender.name], runs[OURS])
    return {name: replace(run, arrays=[], error=cosine_distance(run, runs[OURS])) for name, run in runs.items()}


def cosine_distance(theirs: Run, ours: Run) -> float:
    """The median over the texts."""
    pairs = zip(theirs.arrays, ours.arrays, strict=True)
    return float(np.median([1 - cosines(other.ravel(), array.ravel()) for other, array in pairs]))


def check_agreement(contender: Contender, theirs: Run, ours: Run) -> None:
    if contender.tolerance is None:
        return
    for other, array in zip(theirs.arrays, ours.arrays, strict=True):
        expected = array / np.linalg.norm(array) if contender.normalizes else array
        error = np.abs(other - expected).max()
        if other.shape != array.shape or not error <= contender.tolerance:
            sys.exit(f"{contender.name} and t5serve differ by {error:.1e}: the timings would mean nothing.")


if __name__ == "__main__":
    main()
