"""The texts that the benchmarks send."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

WORDS = (  # noqa: SIM905
    "the of and in to a was is for by with as that from at river council harvest engine museum winter treaty "
    "railway 1887 province measured northern electricity composer population, founded later several between "
    "university cathedral trade. glacier photosynthesis parliament first during because mathematician coast"
).split()


@dataclass(frozen=True)
class Corpus:
    name: str
    questions: list[str]
    paragraphs: list[str]
    answering: list[int] | None = None  # for each question, the paragraph that answers it


def load_corpus(path: Path | None) -> Corpus:
    """A file in SQuAD's format, such as XQuAD. Without one, seeded strings of words of similar lengths."""
    if path is None:
        rng = random.Random(0)

        def text(median_words: int) -> str:
            return " ".join(rng.choices(WORDS, k=max(3, round(median_words * rng.lognormvariate(0, 0.4)))))

        return Corpus("generated text", [text(11) + "?" for _ in range(400)], [text(125) for _ in range(240)])
    entries = [entry for article in json.loads(path.read_bytes())["data"] for entry in article["paragraphs"]]
    questions = [qa["question"] for entry in entries for qa in entry["qas"]]
    answering = [index for index, entry in enumerate(entries) for _ in entry["qas"]]
    return Corpus(path.name, questions, [entry["context"] for entry in entries], answering)
