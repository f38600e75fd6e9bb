"""Trace our encoder to an ONNX graph in which every size but the model's own is dynamic."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from t5serve.runtime.bundle import GRAPH, WEIGHTS
from t5serve.runtime.graph import Text, make_inputs, tap_input, tap_names
from t5serve.runtime.layout import Tiling
from t5serve.runtime.manifest import Architecture
from t5serve_export.attention import Layout
from t5serve_export.fused_attention import inline_attention
from t5serve_export.model import Encoder

OPSET = 23

# The tracer takes a size of 0 or 1 for a constant, so the example has several texts, tiles and tapped rows.
EXAMPLE_LENGTHS = [19, 6]
EXAMPLE_TILING = Tiling(max_untiled=7, tile_size=7, length_multiple=1)


def as_arguments(arch: Architecture, inputs: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """The graph's inputs, as the arguments of `Encoder.forward`."""
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    return {
        "input_ids": tensors["input_ids"],
        "layout": Layout(*(tensors[name] for name in Layout._fields)),
        "head_mask": tensors["head_mask"],
        "taps": {name: tensors[tap_input(name)] for name in tap_names(arch.num_layers)},
    }


def trace(encoder: Encoder) -> ir.Model:
    arch = encoder.arch
    taps = tap_names(arch.num_layers)
    texts = [Text(np.zeros(length, np.int64), length) for length in EXAMPLE_LENGTHS]
    example = as_arguments(arch, make_inputs(arch, EXAMPLE_TILING, texts, dict.fromkeys(taps, np.arange(5))))
    keys = {0: "texts", 1: "keys"}
    layout = Layout({0: "tiles", 1: "texts", 2: "tile_size"}, keys, keys, {0: "tokens"})  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):  # they are about the tracer's own internals
        program = torch.onnx.export(
            encoder.eval(),
            kwargs=example,
            input_names=["input_ids", *Layout._fields, "head_mask", *map(tap_input, taps)],
            output_names=["encoding", *taps],
            dynamic_shapes={
                "input_ids": {0: "tokens"},
                "layout": layout,
                "head_mask": {1: "tokens"},
                "taps": {name: {0: torch.export.Dim.DYNAMIC} for name in taps},
            },
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    inline_attention(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of the exporting machine
    return program.model


def save(model: ir.Model, folder: Path) -> None:
    """Weights always go in a file of their own: a graph file ends at 2 GB, and onnxruntime maps this one."""
    ir.save(model, folder / GRAPH, external_data=WEIGHTS)
