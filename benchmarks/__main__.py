"""Time t5serve and its peers in alternating rounds of one run, and check that they give the same numbers."""

import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import click
import numpy as np
from transformers import AutoTokenizer

from benchmarks import report, servers
from benchmarks.corpus import load_corpus
from benchmarks.libraries import Library, installed_libraries, matrix_product_rate
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.servers import Run, Server
from benchmarks.workloads import Workload, make_workloads
from t5serve.bundle.manifest import Architecture, Precision
from t5serve.bundle.source import DEFAULT_MODEL

TOLERANCE = 1e-4


def check_agreement(name: str, theirs: Run, ours: Run, *, normalized: bool) -> None:
    for other, array in zip(theirs.arrays, ours.arrays, strict=True):
        expected = array / np.linalg.norm(array) if normalized else array
        if other.shape != array.shape or not np.abs(other - expected).max() <= TOLERANCE:
            sys.exit(f"{name} and t5serve differ by more than {TOLERANCE}: the timings would mean nothing.")


def flops(arch: Architecture, lengths: list[int]) -> int:
    """Of the weights' products and attention's two, for real tokens only."""
    width = arch.num_heads * arch.d_kv
    weights = 4 * arch.d_model * width + (3 if arch.gated else 2) * arch.d_model * arch.d_ff
    return sum(arch.num_layers * length * (2 * weights + 4 * length * width) for length in lengths)


def run_round(
    workload: Workload, contenders: list[Server | Library], exact: list[Server | Library], number: int
) -> dict[str, Run]:
    runs = {}
    for contender in contenders[:: -1 if number % 2 else 1]:
        if contender.offers(workload):
            time.sleep(0.3)  # the last one's threads stop spinning
            runs[contender.name] = contender.run(workload)
    for contender in exact:
        if contender.name in runs:
            check_agreement(contender.name, runs[contender.name], runs["t5serve"], normalized=contender.normalizes)
    return {name: replace(run, arrays=[]) for name, run in runs.items()}


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--workload", "chosen", multiple=True, help="Only this one; may be repeated.")
@click.option("--infinity", type=click.Path(exists=True, path_type=Path), help="The infinity_emb program.")
@click.option("--infinity-onnx", type=Path, help="A folder with the model's stock ONNX export, for that engine.")
@click.option("--also", type=click.Choice(["int8", "fp16", "bf16"]), multiple=True, help="Add this precision.")
@click.option("--decoder", is_flag=True, help="Time greedy decoding instead.")
@click.option("--libraries", is_flag=True, help="Add the installed in-process peers to bulk, on the CPU.")
def main(
    model: str,
    corpus: Path | None,
    device: str,
    rounds: int,
    chosen: tuple[str, ...],
    infinity: Path | None,
    infinity_onnx: Path | None,
    also: tuple[Precision, ...],
    decoder: bool,
    libraries: bool,
) -> None:
    checkpoint, texts = checkpoint_of(model), load_corpus(corpus)
    bundle = bundle_of(checkpoint, decoder=decoder)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, model_max_length=sys.maxsize)
    everything = {workload.name: workload for workload in make_workloads(texts, tokenizer, bundle.manifest)}
    if unknown := set(chosen) - everything.keys():
        raise click.BadParameter(f"{unknown.pop()} is none of: {', '.join(everything)}", param_hint="--workload")
    workloads = [everything[name] for name in chosen or everything]
    ours = [servers.t5serve("t5serve", bundle.folder, device)]
    ours += [servers.t5serve(f"t5serve {other}", bundle_of(checkpoint, other).folder, device) for other in also]
    peers = [servers.plain(checkpoint, device)]
    if infinity:
        peers.append(servers.infinity(infinity, checkpoint, device, "torch"))
        peers += [servers.infinity(infinity, infinity_onnx, device, "optimum")] if infinity_onnx else []
    in_process = installed_libraries(checkpoint) if libraries else []

    results: dict[str, report.Runs] = defaultdict(lambda: defaultdict(list))
    rates, at_rest = [], {}
    with ExitStack() as stack:
        for server in ours + peers:
            stack.enter_context(server.running())
            server.run(Workload("first query", [texts.questions[:1]]))
            at_rest[server.name] = server.memory()[0]
            for workload in filter(server.offers, workloads):  # first runs pay for memory that later ones reuse
                server.run(replace(workload, requests=workload.requests[: 1 + len(workload.requests) // 8]))
        for library in in_process:
            stack.enter_context(library.running())
        for number in range(rounds):
            for workload in workloads:
                click.echo(f"Round {number + 1} of {rounds}: {workload.name}", err=True)
                if workload.name == "bulk" and device == "cpu":
                    rates.append(matrix_product_rate())
                runs = run_round(workload, [*ours, *peers, *in_process], [*peers, *in_process], number)
                for name, run in runs.items():
                    results[workload.name][name].append(run)
        footprints = [
            [s.name, report.duration(s.start_seconds), f"{at_rest[s.name]:.0f} MB", f"{s.memory()[1]:.0f} MB"]
            for s in ours + peers
        ]

    print(f"\n{model} on {device}, {texts.name}, median of {rounds} rounds.\n{report.hardware()}.")
    print(f"Every peer's numbers agree with t5serve's within {TOLERANCE}.")
    report.print_servers(results, [s.name for s in ours + peers], [s.name for s in peers])
    report.print_table(["Server", "Ready after", "Memory after one query", "Peak memory"], footprints)
    if rates:
        bulk = results["bulk"]
        work = flops(bundle.manifest.architecture, [len(ids) for ids in tokenizer(everything["bulk"].texts).input_ids])
        labels = {library.name: f", in process, batches of {library.batch_size}" for library in in_process}
        rows = [
            [
                name + labels.get(name, ""),
                report.duration(report.typical(runs)),
                f"{median(work / run.seconds / rate for run, rate in zip(runs, rates, strict=True)):.0%}",
                "" if name == "t5serve" else report.speed_up(bulk["t5serve"], runs),
            ]
            for name, runs in bulk.items()
        ]
        share = f"Share of the matrix-product rate, {median(rates) / 1e9:.0f} GFLOP/s"
        report.print_table(["Bulk", "Total", share, "t5serve against it"], rows)


if __name__ == "__main__":
    main()
