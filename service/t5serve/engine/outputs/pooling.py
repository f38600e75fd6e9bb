"""Pooling, which turns a text's rows of the encoding into one vector."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import safetensors.numpy

from t5serve.bundle.folder import MODULES, Bundle
from t5serve.bundle.manifest import PoolingMode, SentenceModel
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
    """One way to pool, with the small layers that follow it."""

    def __init__(self, sentence: SentenceModel, d_model: int, tensors: Mapping[str, Floats]) -> None:
        self.sentence = sentence
        self._tensors = tensors
        self.pooled_width = len(sentence.pooling) * d_model  # before the modules
        self.width = int(self.apply_modules(np.ones((1, self.pooled_width), np.float32)).shape[1])

    def as_mean(self, rows: Integers) -> Integers | None:
        """The rows whose mean this pooling is, if it is one. The device can work that out."""
        match self.sentence.pooling:
            case ["mean"]:
                return rows
            case ["first"]:
                return rows[:1]
            case ["last"]:
                return rows[-1:]
        return None

    def pool(self, encoding: Floats, parts: Sequence[Rows]) -> Floats:
        """One vector for each part of the encoding's rows."""
        vectors = np.empty((len(parts), self.pooled_width), np.float32)
        positions = np.arange(len(encoding))
        for vector, part in zip(vectors, parts, strict=True):
            vector[:] = np.concatenate([MODES[mode](encoding[part], positions[part]) for mode in self.sentence.pooling])
        return vectors

    def apply_modules(self, vectors: Floats) -> Floats:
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

    def _linear(self, name: str, vectors: Floats) -> Floats:
        return np.asarray(vectors @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"])


def load_poolers(bundle: Bundle) -> dict[str, Pooler]:
    """A pooler for each value of `pooling`. Only `model`, the checkpoint's own, has modules."""
    manifest = bundle.manifest
    d_model = manifest.architecture.d_model
    tensors = safetensors.numpy.load(bundle.read(MODULES)) if MODULES in manifest.checksums else {}
    poolers: dict[str, Pooler] = {mode: Pooler(SentenceModel(pooling=[mode]), d_model, {}) for mode in MODES}
    poolers["model"] = Pooler(manifest.sentence or SentenceModel(), d_model, tensors)
    return poolers
