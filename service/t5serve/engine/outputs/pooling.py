"""From a text's rows of the encoding to one vector."""

from collections.abc import Callable, Sequence

import numpy as np
import safetensors.numpy

from t5serve.bundle.folder import MODULES, Bundle
from t5serve.bundle.manifest import PoolingMode, SentenceModel
from t5serve.engine.requests import Pooling
from t5serve.runtime.graph import Floats

# Each takes the rows, and the position of the first one.
MODES: dict[PoolingMode, Callable[[Floats, int], Floats]] = {
    "mean": lambda rows, _: rows.mean(axis=0),
    "max": lambda rows, _: rows.max(axis=0),
    "first": lambda rows, _: rows[0],
    "last": lambda rows, _: rows[-1],
    "mean_sqrt_length": lambda rows, _: rows.sum(axis=0) / len(rows) ** 0.5,
    "weighted_mean": lambda rows, first: np.average(rows, 0, np.arange(1, len(rows) + 1, dtype=np.float32) + first),
}
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}


def normalize(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors))[..., None], 1e-12))


class Pooler:
    def __init__(self, bundle: Bundle) -> None:
        self.model = bundle.manifest.sentence or SentenceModel()
        self._d_model = bundle.manifest.architecture.d_model
        self._dense = safetensors.numpy.load_file(bundle.folder / MODULES) if bundle.manifest.sentence else {}
        self._model_width = self.pool("model", np.ones((1, self._d_model), np.float32), [slice(0, 1)]).shape[1]

    def width(self, pooling: Pooling) -> int:
        return int(self._model_width) if pooling == "model" else self._d_model

    def pool(self, pooling: Pooling, encoding: Floats, parts: Sequence[slice]) -> Floats:
        """One vector for each part of the encoding's rows."""
        modes = self.model.pooling if pooling == "model" else [pooling]
        pooled = [[MODES[mode](encoding[part], part.start) for mode in modes] for part in parts]
        vectors = np.array(pooled, np.float32).reshape(len(parts), len(modes) * self._d_model)
        if pooling != "model":
            return vectors
        for index, module in enumerate(self.model.modules):
            if module.kind == "dense":
                projected = vectors @ self._dense[f"{index}.weight"].T + self._dense[f"{index}.bias"]
                vectors = ACTIVATIONS[module.activation](projected)
            else:
                vectors = normalize(vectors)
        return vectors[:, : self.model.dimensions]
