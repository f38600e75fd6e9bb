"""How far each precision is from transformers' fp32: on a corpus, and on text that is harder to quantize."""

import inspect
import random
import statistics
import unicodedata
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np
import torch
import transformers

from benchmarks.corpus import Corpus, load_corpus
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.report import print_table
from t5serve.bundle.manifest import Precision
from t5serve.bundle.options import DEFAULT_MODEL
from t5serve.runtime.arrays import Floats
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from t5serve_export.verify.bounds import cosines

Encode = Callable[[list[int]], Floats]
THEIR_BF16 = "transformers-bf16"
PIECES_PER_KIND = 100
PIECE_CHARACTERS = 400
FOREIGN_WORDS = ["город", "река", "зима", "世界", "你好", "θάλασσα", "مدينة", "größer", "würde", "être", "după", "și"]


def of_transformers(folder: Path, dtype: torch.dtype) -> Encode:
    model = transformers.AutoModelForTextEncoding.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model.requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).last_hidden_state[0].float().numpy()


def of_t5serve(folder: Path, precision: Precision, device: str) -> Encode:
    session = open_session(bundle_of(folder, precision), DeviceOptions(device=device))
    return lambda ids: session.encoder.run([EncoderInput(np.array(ids))])[0]["encoding"]


def texts_by_kind(corpus: Corpus) -> dict[str, list[str]]:
    """Code and technical prose come from Python's own library and reference. Proteins are random residues."""
    rng = random.Random(0)
    odd = [chr(code) for code in range(0xA1, 0x2800) if unicodedata.category(chr(code))[0] in "LNPS"]

    def pieces(text: str) -> list[str]:
        starts = rng.sample(range(len(text) - PIECE_CHARACTERS), PIECES_PER_KIND)
        return [text[start : start + PIECE_CHARACTERS] for start in starts]

    def with_odd_characters(text: str) -> str:
        words = text.split()
        for _ in range(len(words) // 4):
            words.insert(rng.randrange(len(words)), rng.choice(odd[:200] if rng.random() < 0.7 else odd))
        return " ".join(words)

    def protein() -> str:
        return " ".join(rng.choices("ACDEFGHIKLMNPQRSTVWY", k=rng.randrange(30, 100)))

    def in_other_scripts() -> str:
        return " ".join(rng.choices(FOREIGN_WORDS, k=rng.randrange(8, 30)))

    reference = " ".join(topics.values())
    return {
        "paragraphs": corpus.paragraphs,
        "questions": corpus.questions,
        "pieces of code": pieces(inspect.getsource(statistics)),
        "of technical prose": pieces(reference),
        "with odd characters": [with_odd_characters(piece) for piece in pieces(reference)],
        "in other scripts": [in_other_scripts() for _ in range(PIECES_PER_KIND)],
        "proteins": [protein() for _ in range(PIECES_PER_KIND)],
    }


def padded_prompts(corpus: Corpus, tokenizer: Any, every: int) -> list[list[int]]:
    """Questions, padded as FLUX pads a prompt. Their pads are attended to."""
    prompts = corpus.questions[:PIECES_PER_KIND:every]
    return list(tokenizer(prompts, padding="max_length", max_length=512).input_ids)


def compare(ours: list[Floats], theirs: list[Floats]) -> list[str]:
    our_means = np.stack([encoding.mean(axis=0) for encoding in ours])
    their_means = np.stack([encoding.mean(axis=0) for encoding in theirs])
    pooled = cosines(our_means, their_means)
    tokens = cosines(np.concatenate(ours), np.concatenate(theirs))
    errors = np.array([np.abs(our - their).max() for our, their in zip(ours, theirs, strict=True)])
    differences = np.concatenate(ours) - np.concatenate(theirs)
    distances = np.linalg.norm(differences, axis=1) / np.linalg.norm(np.concatenate(theirs), axis=1)
    return [
        f"{tokens.mean():.5f}",
        f"{np.median(distances):.1e}",
        f"{np.median(1 - pooled):.1e}, {np.percentile(1 - pooled, 99):.1e}",
        f"{np.median(errors):.1e}, {errors.max():.1e} ({(errors > 1e-4).sum()})",
    ]


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option(
    "--precision",
    "chosen",
    type=click.Choice(["fp32", "int8", "fp16", "bf16", THEIR_BF16]),
    multiple=True,
    default=["fp32", "int8", "bf16"],
)
@click.option("--every", type=click.IntRange(1), default=1, help="Use only every nth text.")
@click.option("--kind", "kinds", multiple=True, help="Only this kind of text, such as 'padded prompts'.")
def main(model: str, corpus: Path | None, device: str, chosen: list[Precision], every: int, kinds: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    folder = checkpoint_of(model)
    texts = load_corpus(corpus)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9)
    ids = {kind: tokenizer(found[::every]).input_ids for kind, found in texts_by_kind(texts).items()}
    ids["padded prompts"] = padded_prompts(texts, tokenizer, every)
    if kinds:
        ids = {kind: found for kind, found in ids.items() if kind in kinds}
    reference = of_transformers(folder, torch.float32)
    expected = {kind: list(map(reference, ids[kind])) for kind in ids}

    rows = []
    for name in chosen:
        if str(name) == THEIR_BF16:
            encode = of_transformers(folder, torch.bfloat16)
        else:
            encode = of_t5serve(folder, name, device)
        for kind in ids:
            encodings = list(map(encode, ids[kind]))
            rows.append([name, f"{len(encodings)} {kind}", *compare(encodings, expected[kind])])
    print(f"\n{model} on {device}, {texts.name}")
    columns = [
        "Mean token cosine",
        "A row's median error",
        "1 - pooled cosine: median, p99",
        "Largest error: median, worst (over 1e-4)",
    ]
    print_table(["Precision", "Texts", *columns], rows)


if __name__ == "__main__":
    main()
