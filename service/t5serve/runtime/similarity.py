"""The measure by which a bundle's encodings are compared with the reference's."""

import numpy as np
from numpy.typing import NDArray


def cosines(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> NDArray[np.float64]:
    """One cosine for each row."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    return np.asarray(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))
