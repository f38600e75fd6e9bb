"""The steps from a checkpoint to a verified bundle."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from t5serve.runtime import bundle
from t5serve.runtime.manifest import Manifest
from t5serve.source import Source
from t5serve_export.checkpoint import Checkpoint
from t5serve_export.tokenizer import load_reference_tokenizer, save_tokenizer
from t5serve_export.trace import save, trace
from t5serve_export.verify import run_reference, verify
from t5serve_export.weights import build_encoder, read_tensors, save_bias

Step = Callable[[str], AbstractContextManager[object]]


def write_bundle(source: Source, checkpoint: Checkpoint, folder: Path, step: Step) -> Manifest:
    """Fill an empty folder. The manifest comes last, once the rest has passed the check."""
    with step("Building the tokenizer"):
        tokenizer = load_reference_tokenizer(checkpoint.tokenizer_folder)
        tokenization = save_tokenizer(tokenizer, checkpoint.architecture.vocab_size, folder / bundle.TOKENIZER)
    with step("Tracing the encoder to ONNX"):
        _write_encoder(checkpoint, folder)
    with step("Checking it against transformers"):
        manifest = Manifest(
            model=source.name,
            revision=checkpoint.revision,
            requested_revision=source.revision,
            subfolder=source.subfolder,
            tokenizer=source.tokenizer,
            precision="fp32",
            architecture=checkpoint.architecture,
            tokenization=tokenization,
            checksums={path.name: bundle.checksum(path) for path in sorted(folder.iterdir())},
        )
        verification = verify(bundle.Bundle(folder, manifest), run_reference(checkpoint, tokenizer))
    manifest = manifest.model_copy(update={"verification": verification})
    (folder / bundle.MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def _write_encoder(checkpoint: Checkpoint, folder: Path) -> None:
    tensors = read_tensors(checkpoint.weight_files)
    encoder = build_encoder(checkpoint.architecture, tensors)
    save_bias(encoder, tensors, folder / bundle.BIAS)
    save(trace(encoder), folder)
