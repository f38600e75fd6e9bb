"""The time that a server on loopback adds to a diffusion prompt's encoding: 512 tokens of T5-XXL's width.

The model is seeded, with one narrow layer, so that the variation in its own time does not hide the difference.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import click
import torch
import transformers

from benchmarks import report, servers
from benchmarks.models import checkpoint_of
from t5serve import Client, Model, TextEncoder
from t5serve.bundle.cache import export
from t5serve.bundle.options import DEFAULT_MODEL, ExportOptions

NUM_TOKENS = 512
WARM_UP_ROUNDS = 3


def export_seeded(width: int, folder: Path) -> Path:
    checkpoint = folder / "checkpoint"
    torch.manual_seed(0)
    config = transformers.T5Config.from_dict({"d_model": width, "d_ff": 64, "num_heads": 1, "num_layers": 1})
    transformers.T5EncoderModel(config).save_pretrained(checkpoint)
    export(ExportOptions(model=str(checkpoint), tokenizer=str(checkpoint_of(DEFAULT_MODEL))), folder / "bundle")
    return folder / "bundle"


def take_turns(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # until the other process's threads have stopped spinning
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[WARM_UP_ROUNDS:] for name, times in seconds.items()}


@click.command(help=__doc__)
@click.option("--width", type=click.IntRange(1), default=4096, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=50, show_default=True)
def main(width: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bundle = export_seeded(width, Path(folder))
        server = servers.t5serve("t5serve", bundle, "cpu")
        with server.running(), Model(bundle, device="cpu") as model, Client(f"127.0.0.1:{server.port}") as client:
            input_ids = torch.randint(2, 32000, (1, NUM_TOKENS))
            id_lists = input_ids.tolist()
            encoder = TextEncoder(client)
            calls: dict[str, Callable[[], object]] = {
                "Model": lambda: model.encode(input_ids=id_lists),
                "Client": lambda: client.encode(input_ids=id_lists),
                "TextEncoder over Client": lambda: encoder(input_ids),
            }
            seconds = take_turns(calls, rounds)
    rows = []
    for name, times in seconds.items():
        added = median(own - models for own, models in zip(times, seconds["Model"], strict=True))
        rows.append([name, report.duration(median(times)), report.duration(added)])
    print(report.hardware())
    report.print_table([f"{NUM_TOKENS} x {width:,}, float32", "Median time", "Added to Model's"], rows)


if __name__ == "__main__":
    main()
