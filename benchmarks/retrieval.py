"""Rank a corpus's paragraphs for its questions, with /v1/embeddings and with sentence-transformers."""

from pathlib import Path

import click
import httpx
import numpy as np
import orjson
from sentence_transformers import SentenceTransformer

from benchmarks import servers
from benchmarks.corpus import load_corpus
from benchmarks.models import bundle_of, checkpoint_of


@click.command(help=__doc__)
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2", show_default=True)
@click.option("--corpus", type=click.Path(exists=True, path_type=Path), required=True, help="In SQuAD's format.")
def main(model: str, corpus: Path) -> None:
    checkpoint, texts = checkpoint_of(model), load_corpus(corpus)
    inputs, num_paragraphs = texts.paragraphs + texts.questions, len(texts.paragraphs)
    server = servers.t5serve("t5serve", bundle_of(checkpoint).folder, "cpu", "--truncate", "--max-inputs", "100000")
    with server.running():
        reply = httpx.post(f"http://127.0.0.1:{server.port}/v1/embeddings", json={"input": inputs}, timeout=None)
    ours = np.array([item["embedding"] for item in orjson.loads(reply.raise_for_status().content)["data"]])
    theirs = np.asarray(SentenceTransformer(str(checkpoint), device="cpu").encode(inputs, batch_size=8))
    for name, vectors in (("t5serve", ours), ("sentence-transformers", theirs)):
        best = (vectors[num_paragraphs:] @ vectors[:num_paragraphs].T).argmax(axis=1)
        print(f"{name}: recall@1 {np.mean(best == texts.answering):.4f}")
    print(f"Largest difference between the vectors: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()
