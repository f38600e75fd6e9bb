"""The steps from a checkpoint to a verified bundle."""

from pathlib import Path
from typing import Any

import torch

from t5serve.bundle import folder as bundle
from t5serve.bundle.manifest import Manifest, Precision
from t5serve.bundle.source import Source
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.checkpoint.tokenizer import describe_tokenizer, load_reference_tokenizer, save_tokenizer
from t5serve_export.checkpoint.weights import save_bias, save_modules, stack_weights
from t5serve_export.graph.write import write_stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import note, step
from t5serve_export.verify.check import check_bundle
from t5serve_export.verify.decoder_check import DecoderTooRough
from t5serve_export.verify.reference import Reference, run_reference


def write_bundle(source: Source, checkpoint: Checkpoint, folder: Path) -> Manifest:
    """Fill an empty folder. The manifest comes last, once the rest has passed the check."""
    with step("Building the tokenizer"):
        tokenizer = load_reference_tokenizer(checkpoint)
        save_tokenizer(tokenizer, checkpoint.architecture.vocab_size, folder / bundle.TOKENIZER)
        if checkpoint.decoding:
            vocab_size = checkpoint.decoding.architecture.vocab_size
            save_tokenizer(tokenizer, vocab_size, folder / bundle.TARGET_TOKENIZER, target=True)
    _write_encoder(checkpoint, source.precision, folder)
    manifest = _describe(source, checkpoint, tokenizer)
    if checkpoint.decoding:
        manifest = _add_decoder(manifest, checkpoint, source.precision, folder)

    with step("Running transformers"):
        reference = run_reference(checkpoint, tokenizer)
    try:
        manifest = _check(manifest, reference, folder)
    except DecoderTooRough as cause:
        note(f"{cause} So it stays in fp32.")
        manifest = _check(_add_decoder(manifest, checkpoint, "fp32", folder), reference, folder)
    bundle.write_manifest(folder, manifest)
    return manifest


def _write_encoder(checkpoint: Checkpoint, precision: Precision, folder: Path) -> None:
    with step("Tracing the encoder to ONNX"):
        with torch.device("meta"):
            encoder = Encoder(checkpoint.architecture)
        write_stack(encoder, stack_weights(checkpoint, "encoder"), precision, folder, bundle.ENCODER)
        save_bias(checkpoint, folder / bundle.BIAS)
        save_modules(checkpoint, folder / bundle.MODULES)


def _add_decoder(manifest: Manifest, checkpoint: Checkpoint, precision: Precision, folder: Path) -> Manifest:
    assert checkpoint.decoding
    with step("Tracing the decoder to ONNX"):
        with torch.device("meta"):
            decoder = Decoder(checkpoint.decoding.architecture)
        for name in bundle.DECODER:
            (folder / name).unlink(missing_ok=True)
        write_stack(decoder, stack_weights(checkpoint, "decoder"), precision, folder, bundle.DECODER)
    return manifest.model_copy(update={"decoding": checkpoint.decoding.model_copy(update={"precision": precision})})


def _describe(source: Source, checkpoint: Checkpoint, tokenizer: Any) -> Manifest:
    return Manifest(
        format_version=bundle.FORMAT_VERSION,
        model=source.name,
        revision=checkpoint.revision,
        requested_revision=source.revision,
        subfolder=source.subfolder,
        tokenizer=source.tokenizer,
        filename=source.filename,
        adapter=checkpoint.adapter,
        precision=source.precision,
        architecture=checkpoint.architecture,
        tokenization=describe_tokenizer(tokenizer),
        sentence=checkpoint.sentence.model if checkpoint.sentence else None,
        classifier=checkpoint.classifier,
        checksums={},
    )


def _check(manifest: Manifest, reference: Reference, folder: Path) -> Manifest:
    with step("Checking the bundle against it"):
        checksums = {path.name: bundle.checksum(path) for path in sorted(folder.iterdir())}
        new = bundle.Bundle(folder, manifest.model_copy(update={"checksums": checksums}), mapped=True)
        return check_bundle(new, open_session(new, DeviceOptions(device="cpu")), reference)
