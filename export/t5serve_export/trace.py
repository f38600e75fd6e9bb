"""Trace our encoder to an ONNX graph in which every size but the model's own is dynamic."""

import warnings
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from t5serve.runtime.bundle import GRAPH, WEIGHTS
from t5serve.runtime.layout import Tiling, lay_out
from t5serve.runtime.session import tap_input, tap_names
from t5serve_export.attention import Layout
from t5serve_export.fused_attention import inline_attention
from t5serve_export.model import Encoder

OPSET = 23

# The tracer takes a size of 0 or 1 for a constant, so the example has several texts, tiles and tapped rows.
EXAMPLE_LENGTHS = [19, 6]
EXAMPLE_TILING = Tiling(max_untiled=7, tile_size=7, length_multiple=1)


def trace(encoder: Encoder) -> ir.Model:
    arch = encoder.arch
    num_tokens = sum(EXAMPLE_LENGTHS)
    arrays = lay_out(EXAMPLE_LENGTHS, EXAMPLE_TILING)
    taps = tap_names(arch.num_layers)
    example = {
        "input_ids": torch.zeros(num_tokens, dtype=torch.int64),
        "layout": Layout(**{name: torch.from_numpy(array) for name, array in arrays.items()}),
        "head_mask": torch.ones(arch.num_layers, num_tokens, arch.num_heads, 1),
        "taps": {name: torch.arange(5) for name in taps},
    }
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
