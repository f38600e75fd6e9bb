"""Check a device against the reference vectors in a bundle's manifest."""

from typing import TYPE_CHECKING

import numpy as np

from t5serve.bundle.manifest import Probe
from t5serve.errors import SetupError
from t5serve.runtime.interface import EncoderInput

if TYPE_CHECKING:
    from t5serve.runtime.session import Session


def probe_error(session: "Session", probe: Probe) -> float:
    """The largest distance of a mean encoding from its reference, as a share of the reference's length."""
    texts = []
    for ids in probe.input_ids:
        texts.append(EncoderInput(np.array(ids, np.int64), len(ids), taps=(), mean_rows=slice(0, len(ids))))
    means = np.stack([output["mean"] for output in session.encoder.run(texts)])
    distances = np.linalg.norm(means - probe.means, axis=1)
    return float((distances / np.linalg.norm(probe.means, axis=1)).max())


def check_probe(session: "Session", probe: Probe) -> None:
    """As the first run, this also warms the session."""
    try:
        error = probe_error(session, probe)
    except Exception as cause:
        raise SetupError(f"The model does not run on {session.provider}: {cause}") from None
    if not error <= probe.tolerance:
        raise SetupError(
            f"On {session.provider} the model's results are {error:.1%} off its reference vectors, and the limit is "
            f"{probe.tolerance:.1%}. Try another --precision or --device."
        )
