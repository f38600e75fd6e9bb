"""From a text's rows of the encoding to one vector."""

from collections.abc import Callable, Sequence

import numpy as np
import safetensors.numpy

from t5serve.bundle.folder import MODULES, Bundle
from t5serve.bundle.manifest import PoolingMode, SentenceModel
from t5serve.engine.fields import Pooling
from t5serve.runtime.arrays import Floats, Integers, Rows


def sigmoid(x: Floats) -> Floats:
    """A sigmoid that neither overflows nor loses the digits of a small result."""
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def normalize(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.vecdot(vectors, vectors))
    return np.asarray(vectors / np.maximum(lengths[..., None], 1e-12))


# Each takes the rows, and their positions in the text.
MODES: dict[PoolingMode, Callable[[Floats, Integers], Floats]] = {
    "mean": lambda rows, _: rows.mean(axis=0),
    "max": lambda rows, _: rows.max(axis=0),
    "first": lambda rows, _: rows[0],
    "last": lambda rows, _: rows[-1],
    "mean_sqrt_length": lambda rows, _: rows.sum(axis=0) / len(rows) ** 0.5,
    "weighted_mean": lambda rows, positions: np.average(rows, axis=0, weights=positions + 1),
}
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
}


class Pooler:
    """Pools, and applies the small layers that a checkpoint has after its encoder."""

    def __init__(self, bundle: Bundle) -> None:
        self.sentence = bundle.manifest.sentence or SentenceModel()
        self._d_model = bundle.manifest.architecture.d_model
        self._tensors = {}
        if MODULES in bundle.manifest.checksums:
            self._tensors = safetensors.numpy.load(bundle.read(MODULES))
        example = np.ones((1, len(self.sentence.pooling) * self._d_model), np.float32)
        self._model_width = int(self.apply_modules("model", example).shape[1])

    def width(self, pooling: Pooling) -> int:
        return self._model_width if pooling == "model" else self._d_model

    def pooled_width(self, pooling: Pooling) -> int:
        """The width of a pooled vector before the checkpoint's modules."""
        return len(self._modes(pooling)) * self._d_model

    def as_mean(self, pooling: Pooling, rows: Integers) -> Integers | None:
        """The rows whose mean this pooling is, if it is one. The device can work that out."""
        match self._modes(pooling):
            case ["mean"]:
                return rows
            case ["first"]:
                return rows[:1]
            case ["last"]:
                return rows[-1:]
        return None

    def pool(self, pooling: Pooling, encoding: Floats, parts: Sequence[Rows]) -> Floats:
        """One vector for each part of the encoding's rows."""
        modes = self._modes(pooling)
        vectors = np.empty((len(parts), len(modes), self._d_model), np.float32)
        positions = np.arange(len(encoding))
        for vector, part in zip(vectors, parts, strict=True):
            for index, mode in enumerate(modes):
                vector[index] = MODES[mode](encoding[part], positions[part])
        return vectors.reshape(len(parts), len(modes) * self._d_model)

    def apply_modules(self, pooling: Pooling, vectors: Floats) -> Floats:
        if pooling != "model":
            return vectors
        for index, module in enumerate(self.sentence.modules):
            if module.kind == "dense":
                vectors = ACTIVATIONS[module.activation](self._linear(str(index), vectors))
            else:
                vectors = normalize(vectors)
        return vectors[:, : self.sentence.dimensions]

    def classify(self, first_row: Floats) -> Floats:
        """A cross-encoder's logit, [1]."""
        pooled = np.tanh(self._linear("classifier.pooler", first_row))
        return self._linear("classifier.output", pooled)

    def _modes(self, pooling: Pooling) -> list[PoolingMode]:
        return self.sentence.pooling if pooling == "model" else [pooling]

    def _linear(self, name: str, vectors: Floats) -> Floats:
        return np.asarray(vectors @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"])
