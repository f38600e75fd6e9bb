"""Run our torch model in the place of its graph, on the inputs that the server's runtime makes."""

from collections.abc import Mapping

import numpy as np
import torch
from onnxruntime import OrtValue
from torch import Tensor, nn

from t5serve.runtime.arrays import Arrays
from t5serve.runtime.graph import Graph
from t5serve.runtime.packing import cache_input
from t5serve_export.graph.builder import default_of


class TorchGraph(Graph):
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def allocate(self, num_rows: int, width: int) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(np.empty((num_rows, width), np.float32))

    def run(self, outputs: list[str], inputs: Arrays, caches: Mapping[str, OrtValue] | None = None) -> Arrays:
        tensors = WithDefaults({name: torch.tensor(array) for name, array in inputs.items()})
        for name, cache in (caches or {}).items():
            tensors[cache_input(name)] = torch.from_numpy(cache.numpy())
        with torch.inference_mode():
            results = self._model(tensors)
        return {name: results[name].numpy() for name in outputs}


class WithDefaults(dict[str, Tensor]):
    """A graph's inputs, in which an optional one that is not given is empty."""

    def __missing__(self, name: str) -> Tensor:
        return torch.from_numpy(default_of(name))
