"""A small request and /health beside each kind of heavy work, and the server's peak memory, each against its bound."""

import asyncio
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from benchmarks.corpus import Corpus
from benchmarks.pool import Pool
from benchmarks.servers import SAFETENSORS, Server
from t5serve.bundle.manifest import Architecture, Manifest
from t5serve.engine.limits import Limits
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.options import DeviceOptions

TEXT_TOKENS = 512
MAX_BATCHES = 2
MAX_HEALTH_SECONDS = 0.1
PAUSE_SECONDS = 0.01  # between one timed request and the next
POOLED = {"pooling": "mean", "truncate": True, "max_length": TEXT_TOKENS}


@dataclass(frozen=True)
class Neighbour:
    """Callers that send one request again and again."""

    name: str
    num_callers: int
    fields: dict[str, Any]
    target: str = "POST /encode"
    accept: str = SAFETENSORS

    @property
    def longest_text_bytes(self) -> int:
        texts = self.fields.get("text", [""])
        return len(self.fields.get("prompt", "").encode()) + max(len(text.encode()) for text in texts)


def neighbours(corpus: Corpus, arch: Architecture) -> list[Neighbour]:
    """The heavy work, each within the default limits. The longest texts come last, since a peak of memory stays."""
    max_reply_bytes = Limits().max_response_bytes
    ids = [300 + position for position in range(TEXT_TOKENS)]
    prose = " ".join(corpus.paragraphs * 10)
    # The texts of a request all differ, since equal ones would be encoded once.
    id_lists = [[300 + index, *ids[1:]] for index in range(2048)]
    numbers = [str(index) for index in range(2048)]
    questions = [f"{index}. {question}" for index, question in enumerate((corpus.questions * 600)[:600])]
    mask = np.ones((arch.num_layers, arch.num_heads)).tolist()
    num_with_attentions = max(1, max_reply_bytes // (2 * arch.num_layers * arch.num_heads * TEXT_TOKENS**2) - 1)
    attentions = {"output_attentions": True, "pooling": "mean", "dtype": "bfloat16"}
    long_target = {"input_ids": ids[:8], "target_ids": [300] * 1537, "layers": [0, 1], "output_attentions": True}
    padded = {"text": numbers, "pad_to": 2048, "padding": "masked", "pooling": "mean"}
    edit = {"site": "head", "layer": 0, "head": 0, "positions": list(range(2048)), "add": [0.5] * arch.d_kv}
    return [
        Neighbour("paragraphs", 16, {"text": corpus.paragraphs[:1], **POOLED}),
        Neighbour("barely small requests", 16, {"input_ids": ids[:230], "pooling": "mean"}),
        Neighbour("2,048 texts of 512 ids", 2, {"input_ids": id_lists, "pooling": "mean"}),
        Neighbour("encodings as JSON", 2, {"input_ids": id_lists[:4]}, accept="application/json"),
        Neighbour("the largest attentions", 2, {"input_ids": id_lists[:num_with_attentions], **attentions}),
        Neighbour("one head 1,000 times", 4, {"input_ids": ids[:64], "layers": [0], "heads": [0] * 1000, **attentions}),
        Neighbour("a long prompt", 2, {"text": numbers, "prompt": prose[:1500], **POOLED}),
        Neighbour("pad_to", 2, {"text": numbers, "pad_to": TEXT_TOKENS, "padding": "attended", **POOLED}),
        Neighbour("a head mask for each text", 2, {"text": questions, "head_mask": [mask] * 600, **POOLED}),
        Neighbour("250 kB, in windows", 2, {"text": [prose[:250_000]], "window": 64, "overlap": 16}),
        Neighbour("600 targets", 2, {"text": questions, "target": questions}, "POST /decode"),
        Neighbour("600 predictions", 2, {"text": questions, "max_new_tokens": 32}, "POST /decode"),
        Neighbour("a long target's attentions", 2, long_target | {"dtype": "bfloat16"}, "POST /decode"),
        Neighbour("32 edits of 2,048 positions", 2, padded | {"edits": [edit] * 32}, accept="application/json"),
        Neighbour("260 kB, truncated", 12, {"text": [prose[:260_000]], **POOLED}),
        Neighbour("265 kB, truncated", 12, {"text": [prose[:265_000]], **POOLED}),
        Neighbour("1 MB, truncated", 12, {"text": [prose[:1_000_000]], **POOLED}),
    ]


def documented_bytes(
    manifest: Manifest, idle_bytes: float, body_bytes: int, text_bytes: int, text_tokens: int
) -> float:
    """The sum under "Memory" in docs/deployment.md, for the largest body and the longest text that were sent."""
    arch = manifest.architecture
    tuning = Cpu(DeviceOptions()).tuning
    running_tokens = (tuning.num_bulk_batches + 1) * max(tuning.max_batch_tokens, text_tokens)
    bytes_per_token = 16 * (arch.d_model + arch.d_ff)
    if manifest.decoding:
        bytes_per_token += 4 * manifest.decoding.architecture.vocab_size
    batches = running_tokens * bytes_per_token
    parsing = 15 * body_bytes
    tokenizing = 200 * 3 * text_bytes
    return idle_bytes + Limits().max_inflight_bytes + batches + parsing + tokenizing


async def timed(pool: Pool, target: str, body: bytes) -> float:
    start = time.perf_counter()
    status, reply = await pool.send(target, body)
    if status != 200:
        raise RuntimeError(f"{target} got {status}: {reply[:300]!r}")
    return time.perf_counter() - start


async def idle_seconds(pool: Pool, body: bytes) -> float:
    return statistics.median([await timed(pool, "POST /encode", body) for _ in range(7)])


async def p99_seconds(pool: Pool, target: str, body: bytes, seconds: float) -> float:
    latencies = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        latencies.append(await timed(pool, target, body))
        await asyncio.sleep(PAUSE_SECONDS)
    return float(np.percentile(latencies, 99, method="higher"))


async def keep_sending(port: int, neighbour: Neighbour, body: bytes, statuses: Counter[int]) -> None:
    pool = Pool(port, neighbour.accept)
    while True:
        status = await pool.send_and_discard(neighbour.target, body)
        statuses[status] += 1
        if status == 429:
            await asyncio.sleep(1)
        elif status != 200:
            raise RuntimeError(f"The work named {neighbour.name!r} got {status}.")


async def mixed(server: Server, manifest: Manifest, corpus: Corpus, seconds: float) -> bool:
    """Runs each neighbour for so many seconds. Returns whether all bounds held."""
    pool = Pool(server.port)
    idle_bytes = server.memory()[0] * 1e6
    small = orjson.dumps({"text": corpus.questions[0], "pooling": "mean"})
    batch_tokens = orjson.loads((await pool.send("GET /info"))[1])["max_batch_tokens"]
    batch_ids = [[300 + index] * 128 for index in range(max(batch_tokens, TEXT_TOKENS) // 128)]
    batch = orjson.dumps({"input_ids": batch_ids, "pooling": "mean"})
    batch_seconds = await idle_seconds(pool, batch)
    small_seconds = await idle_seconds(pool, small)
    print(f"Idle: a small request {1000 * small_seconds:.1f} ms, a full batch {1000 * batch_seconds:.0f} ms.")
    print("| Beside | Small p99, ms | In batches | /health p99, ms | Peak, MB | Sum, MB | Replies so far | Bounds |")

    all_held = True
    body_bytes = 0
    text_bytes = 0
    text_tokens = TEXT_TOKENS
    for neighbour in neighbours(corpus, manifest.architecture):
        if neighbour.target == "POST /decode" and not manifest.decoding:
            continue
        body = orjson.dumps(neighbour.fields)
        statuses: Counter[int] = Counter()
        async with asyncio.TaskGroup() as tasks:
            callers = []
            for _ in range(neighbour.num_callers):
                callers.append(tasks.create_task(keep_sending(server.port, neighbour, body, statuses)))
            small_p99, health_p99 = await asyncio.gather(
                p99_seconds(pool, "POST /encode", small, seconds), p99_seconds(pool, "GET /health", b"", seconds)
            )
            for caller in callers:
                caller.cancel()

        body_bytes = max(body_bytes, len(body))
        text_bytes = max(text_bytes, neighbour.longest_text_bytes)
        text_tokens = max(text_tokens, neighbour.fields.get("pad_to", 0))
        peak_mb = server.memory()[1]
        allowed_mb = documented_bytes(manifest, idle_bytes, body_bytes, text_bytes, text_tokens) / 1e6
        num_batches = small_p99 / batch_seconds
        held = num_batches <= MAX_BATCHES and health_p99 < MAX_HEALTH_SECONDS and peak_mb <= allowed_mb
        all_held &= held
        print(
            f"| {neighbour.name} | {1000 * small_p99:.0f} | {num_batches:.2f} | {1000 * health_p99:.0f} "
            f"| {peak_mb:.0f} | {allowed_mb:.0f} | {dict(statuses)} | {'held' if held else 'MISSED'} |"
        )
    return all_held
