"""How the server bears five times the load that it can serve, a long run, and heavy work beside small requests."""

import asyncio
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import click
import numpy as np
import orjson
import uvloop

from benchmarks import servers
from benchmarks.corpus import Corpus, load_corpus
from benchmarks.mixed import mixed
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.pool import Pool
from benchmarks.servers import Server
from benchmarks.workloads import Workload
from t5serve.bundle.options import DEFAULT_MODEL

OVERLOAD = 5
OPTIONS: list[dict[str, Any]] = [
    {},
    {"pooling": "mean", "normalize": True},
    {"pooling": "max", "pad_to": 256, "padding": "masked"},
    {"output_attentions": True, "layers": [-1], "heads": [0]},
    {"output_qkv": True, "output_position_bias": True, "layers": [0], "heads": [1]},
    {"output_hidden_states": [1]},
    {"spans": [[0, 1]]},
]


async def overload(server: Server, texts: list[str], seconds: int) -> None:
    """Requests arrive on a fixed schedule, whether or not the earlier ones were answered."""
    closed_loop = Workload("best", [[text] for text in texts], clients=16)
    runs = [server.run(closed_loop) for _ in range(3)]
    best = len(texts) / min(run.seconds for run in runs)
    pool = Pool(server.port)
    latencies: dict[int | str, list[float]] = defaultdict(list)
    finished = []
    memory = []
    errors = [0.0]

    async def encode(index: int, due: float) -> None:
        status, reply = await pool.send("POST /encode", orjson.dumps({"text": texts[index], "pooling": "mean"}))
        latencies[status].append(time.perf_counter() - due)
        if status == 200:
            finished.append(time.perf_counter())
            errors.append(np.abs(orjson.loads(reply)["results"][0]["embedding"] - runs[0].arrays[index]).max())

    async def health(due: float) -> None:
        status, _ = await pool.send("GET /health")
        latencies["/health" if status == 200 else f"/health {status}"].append(time.perf_counter() - due)
        memory.append(server.memory()[0])

    rng = random.Random(0)
    start = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for number in range(round(OVERLOAD * best * seconds)):
            due = start + number / (OVERLOAD * best)
            if due > time.perf_counter():
                await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(encode(rng.randrange(len(texts)), due))
            if number % 20 == 0:
                tasks.create_task(health(due))
    rate = sum(moment < start + seconds for moment in finished) / seconds
    print(
        f"Best: {best:.1f} requests a second. At {OVERLOAD} times that for {seconds} s: {rate:.1f}, {rate / best:.0%}."
    )
    for kind, found in latencies.items():
        print(f"  {kind}: {len(found)} replies, p99 {np.percentile(found, 99) * 1000:.1f} ms")
    print(f"  Largest error in a 200: {max(errors):.1e}")
    print("  MB, at the end of each sixth:", *(f"{part[-1]:.0f}" for part in np.array_split(memory, 6)))


async def soak(server: Server, corpus: Corpus, count: int) -> None:
    rng = random.Random(0)
    pool = Pool(server.port)
    memory = []
    statuses: Counter[int] = Counter()
    numbers = iter(range(1, count + 1))

    async def client() -> None:
        for number in numbers:
            text = rng.choice(corpus.paragraphs)[: 1 + round(rng.lognormvariate(4, 1))]
            fields = {"text": text.strip() or "a", "truncate": True, **rng.choice(OPTIONS)}
            statuses[(await pool.send("POST /encode", orjson.dumps(fields)))[0]] += 1
            if number % (count // 10) == 0:
                memory.append(server.memory()[0])

    await asyncio.gather(*(client() for _ in range(8)))
    print(f"{count} varied requests, by status: {dict(statuses)}")
    print("  MB, after each tenth:", *(f"{size:.0f}" for size in memory), f"({memory[-1] / memory[0] - 1:+.1%})")


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--seconds", type=click.IntRange(0), default=60, show_default=True, help="Of overload; 0 skips it.")
@click.option("--requests", type=click.IntRange(0), default=20_000, show_default=True, help="In the long run.")
@click.option(
    "--mixed-seconds", type=click.IntRange(0), default=20, show_default=True, help="Of each heavy work; 0 skips them."
)
@click.option("--decoder/--no-decoder", default=True, show_default=True, help="Whether /decode is among that work.")
def main(model: str, corpus: Path | None, seconds: int, requests: int, mixed_seconds: int, decoder: bool) -> None:
    texts = load_corpus(corpus)
    bundle = bundle_of(checkpoint_of(model), decoder=decoder)
    server = servers.t5serve("t5serve", bundle.folder, "cpu")
    if seconds:
        with server.running():
            uvloop.run(overload(server, texts.paragraphs, seconds))
    if requests >= 10:
        with server.running():
            uvloop.run(soak(server, texts, requests))
    if mixed_seconds:
        with server.running():
            if not uvloop.run(mixed(server, bundle.manifest, texts, mixed_seconds)):
                sys.exit("A bound was missed.")


if __name__ == "__main__":
    main()
