"""How far each precision is from transformers' fp32, on every text of a corpus."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from t5serve_export.precision.half import halve
from t5serve_export.verify.torch_session import TorchSession

from benchmarks.corpus import load_corpus
from benchmarks.models import bundle_of, checkpoint_of
from benchmarks.report import print_table
from t5serve.bundle.manifest import Precision
from t5serve.bundle.source import DEFAULT_MODEL, Source
from t5serve.runtime.graph import Floats, Text
from t5serve.runtime.session import Runner, Session
from t5serve_export.checkpoint.finding import fetch_checkpoint
from t5serve_export.checkpoint.weights import load_encoder
from t5serve_export.export import HALF_TYPES
from t5serve_export.verify.check import cosines

Encode = Callable[[list[int]], Floats]
CHOICES = ["fp32", "int8", "fp16", "bf16", "transformers-bf16"]


def of_transformers(folder: Path, dtype: torch.dtype) -> Encode:
    model = transformers.AutoModelForTextEncoding.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model.requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).last_hidden_state[0].float().numpy()


def of_t5serve(folder: Path, precision: Precision, device: str) -> Encode:
    session: Runner
    if precision in HALF_TYPES and device == "cpu":
        checkpoint = fetch_checkpoint(Source(model=str(folder)))
        encoder = load_encoder(checkpoint)
        halve(encoder, HALF_TYPES[precision])
        session = TorchSession(encoder)
    else:
        session = Session(bundle_of(folder, precision), device)
    return lambda ids: session.run([Text(np.array(ids), len(ids))], {})["encoding"]


def compare(ours: list[Floats], theirs: list[Floats]) -> list[str]:
    pooled = cosines(*(np.stack([encoding.mean(axis=0) for encoding in side]) for side in (ours, theirs)))
    errors = np.array([np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True)])
    tokens = np.concatenate(list(map(cosines, ours, theirs)))
    return [
        f"{tokens.mean():.5f}",
        f"{pooled.min():.5f} ({(pooled < 0.998).sum()})",
        f"{np.median(errors):.1e}, {errors.max():.1e} ({(errors > 1e-4).sum()})",
    ]


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), help="A file in SQuAD's format.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--precision", "chosen", type=click.Choice(CHOICES), multiple=True, default=CHOICES)
@click.option("--every", type=click.IntRange(1), default=1, help="Use only every nth text.")
def main(model: str, corpus: Path | None, device: str, chosen: list[Precision], every: int) -> None:
    transformers.logging.disable_progress_bar()
    folder, texts = checkpoint_of(model), load_corpus(corpus)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**9)
    kinds = {"paragraphs": texts.paragraphs, "questions": texts.questions}
    ids = {kind: tokenizer(found[::every]).input_ids for kind, found in kinds.items()}
    reference = of_transformers(folder, torch.float32)
    expected = {kind: list(map(reference, ids[kind])) for kind in ids}
    rows = []
    for name in chosen:
        encode = of_transformers(folder, torch.bfloat16) if name == CHOICES[-1] else of_t5serve(folder, name, device)
        rows += [[name, f"{len(ids[k])} {k}", *compare(list(map(encode, ids[k])), expected[k])] for k in ids]
    print(f"\n{model} on {device}, {texts.name}")
    columns = ["Mean token cosine", "Lowest pooled cosine (under 0.998)", "Largest error: median, worst (over 1e-4)"]
    print_table(["Precision", "Texts", *columns], rows)


if __name__ == "__main__":
    main()
