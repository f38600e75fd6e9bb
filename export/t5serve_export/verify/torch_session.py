"""A stand-in for the server's session that runs our encoder in torch."""

from typing import Any, cast

import torch

from t5serve.runtime.device import STOCK_CPU
from t5serve.runtime.format1 import Format1Encoder
from t5serve.runtime.graph import Graph
from t5serve.runtime.session import Session
from t5serve_export.graph.inputs import as_arguments
from t5serve_export.model.encoder import Encoder


class _TorchGraph:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def run(self, outputs: list[str], inputs: dict[str, Any], num_tokens: int) -> dict[str, Any]:
        with torch.inference_mode():
            encoding, tapped = self._encoder(**as_arguments(self._encoder.arch, inputs))
        return {name: tensor.numpy() for name, tensor in (tapped | {"encoding": encoding}).items()}


def torch_session(encoder: Encoder) -> Session:
    runner = Format1Encoder(cast(Graph, _TorchGraph(encoder)), encoder.arch, STOCK_CPU.tiling)
    return Session(runner, None, STOCK_CPU, "torch", "stock", 1)
