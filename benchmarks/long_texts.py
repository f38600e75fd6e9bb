"""A fresh server's peak memory for one pooled text, at each length."""

import click
from transformers import AutoTokenizer

from benchmarks import report, servers
from benchmarks.corpus import load_corpus
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.workloads import Workload, text_of_length
from t5serve.bundle.options import DEFAULT_MODEL


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--length", "lengths", type=click.IntRange(2), multiple=True, default=[2048, 8192, 65536])
def main(model: str, lengths: list[int]) -> None:
    checkpoint = checkpoint_of(model)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    rows = []
    for length in lengths:
        text = text_of_length(load_corpus(None), tokenizer, length)
        server = servers.t5serve("t5serve", bundle_of(checkpoint).folder, "cpu", "--max-length", str(length))
        with server.running():
            run = server.run(Workload("long", [[text]]))
            rows.append([f"{length:,}", report.duration(run.seconds), f"{server.memory()[1]:.0f} MB"])
    report.print_table(["Tokens", "Time", "Peak memory"], rows)


if __name__ == "__main__":
    main()
