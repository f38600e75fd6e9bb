"""The steps from a checkpoint to a verified bundle."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from t5serve.runtime import bundle
from t5serve.runtime.graph import Text
from t5serve.runtime.manifest import Manifest, Precision
from t5serve.runtime.session import Session
from t5serve.source import Source
from t5serve_export.checkpoint import Checkpoint
from t5serve_export.half import halve
from t5serve_export.int8 import quantize
from t5serve_export.samples import CALIBRATION
from t5serve_export.smoothing import smooth
from t5serve_export.tokenizer import load_reference_tokenizer, save_tokenizer
from t5serve_export.torch_session import TorchSession
from t5serve_export.trace import save, trace
from t5serve_export.verify import make_probe, run_reference, verify
from t5serve_export.weights import build_encoder, read_tensors, save_bias

Step = Callable[[str], AbstractContextManager[object]]


HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def write_bundle(source: Source, checkpoint: Checkpoint, folder: Path, step: Step) -> Manifest:
    """Fill an empty folder. The manifest comes last, once the rest has passed the check."""
    with step("Building the tokenizer"):
        tokenizer = load_reference_tokenizer(checkpoint.tokenizer_folder)
        tokenization = save_tokenizer(tokenizer, checkpoint.architecture.vocab_size, folder / bundle.TOKENIZER)
    with step("Tracing the encoder to ONNX"):
        stand_in = _write_encoder(checkpoint, tokenizer, source.precision, folder)
    with step("Checking it against transformers"):
        manifest = Manifest(
            model=source.name,
            revision=checkpoint.revision,
            requested_revision=source.revision,
            subfolder=source.subfolder,
            tokenizer=source.tokenizer,
            precision=source.precision,
            architecture=checkpoint.architecture,
            tokenization=tokenization,
            checksums={path.name: bundle.checksum(path) for path in sorted(folder.iterdir())},
        )
        expected = run_reference(checkpoint, tokenizer)
        unchecked = bundle.Bundle(folder, manifest)
        session = stand_in or Session(unchecked, "cpu")
        manifest = manifest.model_copy(
            update={
                "verification": verify(unchecked, session, expected),
                "probe": make_probe(session, source.precision, expected),
            }
        )
    (folder / bundle.MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return manifest


def _write_encoder(checkpoint: Checkpoint, tokenizer: Any, precision: Precision, folder: Path) -> TorchSession | None:
    """Returns a stand-in for the graph if the CPU cannot run that. Otherwise the weights' memory is freed."""
    tensors = read_tensors(checkpoint.weight_files)
    encoder = build_encoder(checkpoint.architecture, tensors)
    save_bias(encoder, tensors, folder / bundle.BIAS)
    if precision == "int8":
        smooth(encoder, [Text(np.array(ids), len(ids)) for ids in tokenizer(CALIBRATION).input_ids])
        quantize(encoder)
    elif precision in HALF_TYPES:
        halve(encoder, HALF_TYPES[precision])
    save(trace(encoder), folder)
    return TorchSession(encoder) if precision in HALF_TYPES else None
