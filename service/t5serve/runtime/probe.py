"""Check a device against the reference vectors in a bundle's manifest."""

import numpy as np

from t5serve.bundle.manifest import Probe
from t5serve.errors import SetupError
from t5serve.runtime.graph import Text
from t5serve.runtime.session import Runner


def probe_error(session: Runner, probe: Probe) -> float:
    """The largest distance of a mean encoding from its reference, as a share of the reference's length."""
    encoding = session.run([Text(np.array(ids, np.int64), len(ids)) for ids in probe.input_ids], {})["encoding"]
    ends = np.cumsum([len(ids) for ids in probe.input_ids])
    means = np.stack([rows.mean(axis=0) for rows in np.split(encoding, ends[:-1])])
    return float((np.linalg.norm(means - probe.means, axis=1) / np.linalg.norm(probe.means, axis=1)).max())


def check_probe(session: Runner, probe: Probe) -> None:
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
