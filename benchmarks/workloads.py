"""What is sent, by how many clients, and what they ask for."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.corpus import Corpus
from t5serve.bundle.manifest import Manifest

Output = Literal["embedding", "encoding", "attentions", "target_ids"]

PEER_MAX_TOKENS = 512  # the embedding servers cut longer texts
LONG_TOKENS = 2048


@dataclass(frozen=True)
class Workload:
    name: str
    requests: list[list[str]]
    clients: int = 1
    output: Output = "embedding"  # mean-pooled
    binary: bool = False  # where the server offers it
    long: bool = False

    @property
    def texts(self) -> list[str]:
        return [text for request in self.requests for text in request]


def make_workloads(corpus: Corpus, tokenizer: Any, manifest: Manifest) -> list[Workload]:
    """Those that the bundle can serve. With a decoder, only decoding: the rest is measured without its weight."""
    max_tokens = (manifest.sentence and manifest.sentence.max_length) or PEER_MAX_TOKENS
    rng = random.Random(0)
    questions = rng.sample(corpus.questions, 96)
    paragraphs = rng.sample([p for p in corpus.paragraphs if len(tokenizer(p).input_ids) <= max_tokens], 64)
    mixed = rng.sample(questions + paragraphs[:32], 128)
    whole = " ".join(corpus.paragraphs[:60])
    cut = tokenizer(whole, truncation=True, max_length=LONG_TOKENS, return_offsets_mapping=True)

    def singly(texts: list[str]) -> list[list[str]]:
        return [[text] for text in texts]

    if manifest.decoder:
        sentences = [f"translate English to German: {question}" for question in questions[:8]]
        return [Workload("decode", singly(sentences), output="target_ids")]
    long = Workload("long", [[whole[: cut.offset_mapping[-2][1]]]], long=True)
    return [
        Workload("query", singly(questions)),
        Workload("traffic", singly(mixed), clients=16),
        Workload("bulk", [paragraphs[:32], paragraphs[32:]]),
        Workload("tokens", singly(paragraphs[:8]), output="encoding", binary=True),
        Workload("attention", singly(paragraphs[:4]), output="attentions", binary=True),
        Workload("attention-json", singly(paragraphs[:4]), output="attentions"),
        *([] if manifest.architecture.max_length else [long]),
    ]
