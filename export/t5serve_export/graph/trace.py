"""Trace our encoder and decoder to ONNX graphs in which every size but the model's own is dynamic."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.graph import CACHED, DECODER_INTERNALS, Text, make_inputs, past_input, tap_input, tap_names
from t5serve.runtime.layout import Tiling
from t5serve_export.graph.fused_attention import inline_attention
from t5serve_export.model.attention import Layout
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder, Stack

OPSET = 23
ROWS = {0: torch.export.Dim.DYNAMIC}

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
        **({"positions": tensors["positions"]} if arch.num_positions else {}),
    }


def trace_encoder(encoder: Encoder) -> ir.Model:
    arch = encoder.arch
    taps = tap_names(arch.num_layers)
    texts = [Text(np.zeros(length, np.int64), length) for length in EXAMPLE_LENGTHS]
    example = as_arguments(arch, make_inputs(arch, EXAMPLE_TILING, texts, dict.fromkeys(taps, np.arange(5))))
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
    inputs = ["input_ids", "encoding", *(past_input(f"{kind}.{layer}") for layer in layers for kind in CACHED)]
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
