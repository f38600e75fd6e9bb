"""The steps from a checkpoint to a verified bundle."""

import gc
from pathlib import Path
from typing import Any

import numpy as np
import torch

from t5serve.bundle import folder as bundle
from t5serve.bundle.manifest import Manifest, Precision
from t5serve.bundle.source import Source
from t5serve.runtime.interface import EncoderInput
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import Session, open_session
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.checkpoint.tokenizer import describe_tokenizer, load_reference_tokenizer, save_tokenizer
from t5serve_export.checkpoint.weights import load_decoder, load_encoder, save_bias, save_modules
from t5serve_export.graph.trace import save, trace_decoder, trace_encoder
from t5serve_export.precision.half import halve
from t5serve_export.precision.int8 import quantize
from t5serve_export.precision.smoothing import smooth
from t5serve_export.progress import step
from t5serve_export.verify.check import check_bundle
from t5serve_export.verify.reference import run_reference, token_ids
from t5serve_export.verify.samples import CALIBRATION
from t5serve_export.verify.torch_session import torch_session

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def write_bundle(source: Source, checkpoint: Checkpoint, folder: Path) -> Manifest:
    """Fill an empty folder. The manifest comes last, once the rest has passed the check."""
    with step("Building the tokenizer"):
        tokenizer = load_reference_tokenizer(checkpoint)
        save_tokenizer(tokenizer, checkpoint.architecture.vocab_size, folder / bundle.TOKENIZER)
    if checkpoint.decoding:
        with step("Tracing the decoder to ONNX"):
            _write_decoder(checkpoint, tokenizer, folder)
    with step("Tracing the encoder to ONNX"):
        save_bias(checkpoint, folder / bundle.BIAS)
        save_modules(checkpoint, folder / bundle.MODULES)
        stand_in = _write_encoder(checkpoint, tokenizer, source.precision, folder)
    with step("Running transformers"):
        gc.collect()
        reference = run_reference(checkpoint, tokenizer)
    with step("Checking the bundle against it"):
        manifest = Manifest(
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
            decoding=checkpoint.decoding,
            checksums={path.name: bundle.checksum(path) for path in sorted(folder.iterdir())},
        )
        new = bundle.Bundle(folder, manifest, mapped=True)
        manifest = check_bundle(new, stand_in or open_session(new, DeviceOptions(device="cpu")), reference)
    bundle.write_manifest(folder, manifest)
    return manifest


def _write_encoder(checkpoint: Checkpoint, tokenizer: Any, precision: Precision, folder: Path) -> Session | None:
    """Returns a stand-in for the graph if the CPU cannot run that."""
    encoder = load_encoder(checkpoint)
    if precision == "int8":
        smooth(
            encoder, [EncoderInput(np.array(ids), len(ids)) for ids in token_ids(checkpoint, tokenizer, CALIBRATION)]
        )
        quantize(encoder)
    elif precision in HALF_TYPES:
        halve(encoder, HALF_TYPES[precision])
    save(trace_encoder(encoder), folder / bundle.GRAPH, bundle.WEIGHTS)
    if precision in HALF_TYPES:
        return torch_session(encoder)
    _release(encoder)
    return None


def _release(stack: torch.nn.Module) -> None:
    """onnxscript's optimizer keeps the last graph that it saw, and with it every weight."""
    for tensor in (*stack.parameters(), *stack.buffers()):
        tensor.data = torch.empty(0, dtype=tensor.dtype)


def _write_decoder(checkpoint: Checkpoint, tokenizer: Any, folder: Path) -> None:
    """Always in fp32: one rounding that changes a predicted token changes all that follow."""
    assert checkpoint.decoding and checkpoint.family.decoder
    arch = checkpoint.decoding.architecture
    decoder = load_decoder(checkpoint)
    save(trace_decoder(decoder), folder / bundle.DECODER_GRAPH, bundle.DECODER_WEIGHTS)
    _release(decoder)
    save_tokenizer(tokenizer, arch.vocab_size, folder / bundle.TARGET_TOKENIZER, target=True)
