"""Measure how far a bundle's results are from the reference's, and refuse what is too far for its precision."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from t5serve.bundle.manifest import Precision
from t5serve.errors import SetupError
from t5serve.runtime.arrays import Floats
from t5serve_client.results import EncodeResult

TOLERANCE = 1e-4  # for fp32

# For the other precisions. Rounding throws a rare token far off, so the bounds on the means are the tight ones.
MIN_MEAN_COSINE = 0.99
MAX_MEAN_DISTANCE = 0.12  # of a token's vector, as a share of its length. A cosine cannot see a wrong scale.
MAX_ENCODING_ERROR = 1.0  # as a share of the largest value
MAX_MOVED_ATTENTION = 0.08  # the share of a query's attention that goes to other keys, on average
MAX_POOLED_DISTANCE = 0.2  # as a share of the vector's length
MAX_LOGIT_ERROR = 0.1  # as a share of the largest logit, or of 1


@dataclass(frozen=True)
class TokenErrors:
    """A bundle's errors, with one number for each token of the texts."""

    largest: Floats
    distance: Floats
    cosine: NDArray[np.float64]
    largest_attention: Floats
    moved_attention: Floats


def cosines(ours: Floats, theirs: Floats) -> NDArray[np.float64]:
    """The cosine of each pair of rows."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    return np.asarray(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))


def measure(result: EncodeResult, encoding: Floats, attentions: Floats) -> TokenErrors:
    assert result.encoding is not None and result.attentions is not None
    difference = result.encoding - encoding  # [n, d_model]
    attention_difference = np.abs(result.attentions - attentions)  # [layers, heads, n, n]
    return TokenErrors(
        largest=np.abs(difference).max(axis=1),
        distance=np.linalg.norm(difference, axis=1) / np.linalg.norm(encoding, axis=1),
        cosine=cosines(result.encoding, encoding),
        largest_attention=attention_difference.max(axis=(0, 1, 3)),
        moved_attention=attention_difference.sum(axis=3).mean(axis=(0, 1)) / 2,
    )


def concatenate(by_text: list[TokenErrors]) -> TokenErrors:
    fields = {}
    for name in vars(by_text[0]):
        fields[name] = np.concatenate([getattr(errors, name) for errors in by_text])
    return TokenErrors(**fields)


def check_fp32(errors: TokenErrors, largest_value: float) -> None:
    """Hold fp32 to its tolerance. That grows with the values, since some checkpoints' encodings are far above 1."""
    encoding_error = errors.largest.max()
    attention_error = errors.largest_attention.max()
    if not (encoding_error <= TOLERANCE * max(1.0, largest_value) and attention_error <= TOLERANCE):
        raise SetupError(
            f"The exported model differs from transformers by {encoding_error:.1e} in its encodings and "
            f"{attention_error:.1e} in its attention weights; the limit is {TOLERANCE:.0e}."
        )


def check_reduced_precision(errors: TokenErrors, largest_value: float, precision: Precision) -> None:
    cosine = errors.cosine.mean()
    if not cosine >= MIN_MEAN_COSINE:
        raise accuracy_error(precision, f"mean token cosine with fp32 is {cosine:.4f}, below {MIN_MEAN_COSINE}")
    bounds = [
        ("mean error in a token's encoding", errors.distance.mean(), MAX_MEAN_DISTANCE),
        ("largest error, as a share of its largest value,", errors.largest.max() / largest_value, MAX_ENCODING_ERROR),
        ("mean error in a token's attention weights", errors.moved_attention.mean(), MAX_MOVED_ATTENTION),
    ]
    for name, error, limit in bounds:
        if not error <= limit:
            raise accuracy_error(precision, f"{name} is {error:.0%}, above {limit:.0%}")


def check_pooled(ours: Floats, theirs: Floats, precision: Precision) -> None:
    if precision == "fp32":
        error = np.abs(ours - theirs).max()
        if not error <= TOLERANCE * max(1.0, np.abs(theirs).max()):
            raise SetupError(f"The exported model's pooled vectors differ from the reference's by {error:.1e}.")
    else:
        distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not distance <= MAX_POOLED_DISTANCE:
            raise accuracy_error(precision, f"pooled vectors are {distance:.0%} off")


def check_logits(ours: Floats, theirs: Floats, precision: Precision) -> None:
    limit = TOLERANCE if precision == "fp32" else MAX_LOGIT_ERROR
    error = np.abs(ours - theirs).max()
    if not error <= limit * max(1.0, np.abs(theirs).max()):
        raise SetupError(f"In {precision} the cross-encoder's logits differ from transformers' by {error:.1e}.")


def accuracy_error(precision: Precision, cause: str) -> SetupError:
    return SetupError(f"In {precision} this model's {cause}. Use another --precision.")
