"""Trace our encoder and decoder to ONNX graphs in which every size but the model's own is dynamic."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from t5serve.runtime.format1 import CACHED
from t5serve.runtime.interface import ENCODER_TAPS
from t5serve.runtime.layout import Tiling, lay_out
from t5serve.runtime.packing import tap_input, tap_names
from t5serve_export.graph.fused_attention import inline_attention
from t5serve_export.graph.inputs import as_arguments
from t5serve_export.model.attention import Layout
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder, Stack

OPSET = 23
DECODER_INTERNALS = ("queries", "keys", "values", "cross_queries", "cross_keys", "cross_values")
ROWS = {0: torch.export.Dim.DYNAMIC}

# The tracer takes a size of 0 or 1 for a constant, so the example has several texts, tiles and tapped rows.
EXAMPLE_LENGTHS = [19, 6]
EXAMPLE_TILING = Tiling(max_untiled=7, tile_size=7, length_multiple=1)


def trace_encoder(encoder: Encoder) -> ir.Model:
    arch = encoder.arch
    taps = tap_names(ENCODER_TAPS, arch.num_layers)
    ids = np.zeros(sum(EXAMPLE_LENGTHS), np.int64)
    arrays = {
        "input_ids": ids,
        "positions": ids,
        "head_mask": np.ones((arch.num_layers, len(ids), arch.num_heads, 1), np.float32),
        **lay_out(EXAMPLE_LENGTHS, EXAMPLE_LENGTHS, EXAMPLE_TILING),
        **dict.fromkeys(map(tap_input, taps), np.arange(5)),
    }
    example = as_arguments(arch, arrays)
    tokens, keys = {0: "tokens"}, {0: "texts", 1: "keys"}
    shapes = {
        "input_ids": tokens,
        "layout": Layout({0: "tiles", 1: "texts", 2: "tile_size"}, keys, keys, tokens),  # type: ignore[arg-type]
        "head_mask": {1: "tokens"},
        "taps": dict.fromkeys(taps, ROWS),
        "positions": tokens,
    }
    inputs = ["input_ids", *Layout._fields, "head_mask", *map(tap_input, taps)]
    return _trace(encoder, example, shapes, inputs, ["encoding", *taps])


def trace_decoder(decoder: Decoder) -> ir.Model:
    arch = decoder.arch
    layers, width = range(arch.num_layers), arch.num_heads * arch.d_kv
    example = {
        "input_ids": torch.arange(3),
        "encoding": torch.zeros(5, arch.d_model),
        "past": [{kind: torch.zeros(7 if "cross" in kind else 11, width) for kind in CACHED} for _ in layers],
        **({"positions": torch.arange(3)} if arch.num_positions else {}),
    }
    shapes = dict.fromkeys(example, ROWS) | {"past": [dict.fromkeys(CACHED, ROWS) for _ in layers]}
    inputs = ["input_ids", "encoding", *(f"{kind}.{layer}.past" for layer in layers for kind in CACHED)]
    outputs = ["logprobs", *(f"{kind}.{layer}" for layer in layers for kind in DECODER_INTERNALS)]
    return _trace(decoder, example, shapes, inputs, outputs)


def _trace(
    stack: Stack, example: dict[str, Any], shapes: dict[str, Any], inputs: list[str], outputs: list[str]
) -> ir.Model:
    with warnings.catch_warnings(action="ignore"):  # they are about the tracer's own internals
        program = torch.onnx.export(
            stack.eval(),
            kwargs=example,
            input_names=[*inputs, "positions"] if "positions" in example else inputs,
            output_names=outputs,
            dynamic_shapes={name: shapes[name] for name in example},
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    inline_attention(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with the paths of the exporting machine
    return program.model


def save(model: ir.Model, graph: Path, weights: str) -> None:
    """Weights always go in a file of their own: a graph file ends at 2 GB, and onnxruntime maps this one."""
    ir.save(model, graph, external_data=weights)
