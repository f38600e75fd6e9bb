"""Estimate what a request will cost, in work and in bytes, before either is spent.

Work is counted in tokens: one is what the encoder's matrix multiplications cost for one token. Admission and
scheduling both go by it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from t5serve.bundle.manifest import Architecture
from t5serve.engine.limits import UNLIMITED, Limits
from t5serve.engine.queue.admission import Lease
from t5serve.errors import Remedy, RequestError, brief, raise_limit

# numpy makes one value of a reply, such as an attention weight, in the time of this many of the graph's operations.
# The figure is for a CPU with wide vectors: one that is too low lets batches run longer than they are meant to.
FLOPS_PER_HOST_VALUE = 800
# A token's id, offsets and segment: as arrays, and with its name and their text.
ARRAY_BYTES_PER_TOKEN = 32
BYTES_PER_TOKEN = 80
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class WorkModel:
    def __init__(self, encoder: Architecture) -> None:
        self._encoder = encoder
        self._flops_per_token = _weight_flops(encoder, num_projections=4)

    def encoder(self, length: int) -> float:
        return length + _attention_flops(self._encoder, length, length) / self._flops_per_token

    def decoder(self, arch: Architecture, num_tokens: int, num_keys: int) -> float:
        """`num_keys` counts the source's and the target's."""
        per_token = _weight_flops(arch, num_projections=6) + 2 * arch.d_model * arch.vocab_size
        return (num_tokens * per_token + _attention_flops(arch, num_tokens, num_keys)) / self._flops_per_token

    def cross_keys_and_values(self, arch: Architecture, source_length: int) -> float:
        return source_length * arch.num_layers * 4 * arch.d_model * arch.attention_width / self._flops_per_token

    def host(self, num_values: int) -> float:
        return num_values * FLOPS_PER_HOST_VALUE / self._flops_per_token


def _weight_flops(arch: Architecture, num_projections: int) -> int:
    num_feed_forward_matrices = 3 if arch.gated else 2
    width = num_projections * arch.attention_width + num_feed_forward_matrices * arch.d_ff
    return 2 * arch.num_layers * arch.d_model * width


def _attention_flops(arch: Architecture, num_queries: int, num_keys: int) -> int:
    return 4 * arch.num_layers * arch.attention_width * num_queries * num_keys


@dataclass(frozen=True)
class ReplyForm:
    """How the caller will write the results out, as far as that decides their size."""

    bytes_per_value: int | None = None  # None: as many as the dtype has
    max_label_bytes: int = UNLIMITED  # of all but the tensors: tokens, ids and offsets


class Allowance:
    """Holds one request to the limit on a reply, and charges its memory to its lease."""

    def __init__(self, limits: Limits, form: ReplyForm, lease: Lease | None) -> None:
        self.limits = limits
        self._form = form
        self._lease = lease
        self._label_bytes = 0
        self.writing_size = 0  # about how many numbers' worth of work it is to write the reply

    def on_abandon(self, cancel: Callable[[], object]) -> None:
        if self._lease is not None:
            self._lease.on_end(cancel)

    def take(self, num_bytes: int) -> None:
        if self._lease is not None:
            self._lease.take(num_bytes)

    def take_labels(self, num_tokens: int, num_bytes_as_text: int) -> None:
        self._label_bytes += num_bytes_as_text
        if self._label_bytes > self._form.max_label_bytes:
            cause = (
                f"The reply's tokens, ids and offsets would take over {self._form.max_label_bytes} bytes, "
                "which is all that its form has room for."
            )
            raise RequestError("response_too_large", cause, "send fewer or shorter texts")
        self.take(num_tokens * ARRAY_BYTES_PER_TOKEN + num_bytes_as_text)
        self.writing_size += num_bytes_as_text // 2

    def take_tensors(self, num_values: int, dtype: str, remedies: Sequence[str | Remedy]) -> None:
        num_bytes = num_values * (self._form.bytes_per_value or DTYPE_BYTES[dtype])
        self.check_reply(num_bytes, remedies)
        self.take(num_bytes)
        if self._form.bytes_per_value is not None:
            self.writing_size += num_values

    def check_reply(self, num_bytes: int, remedies: Sequence[str | Remedy]) -> None:
        limit = self.limits.max_response_bytes
        if num_bytes > limit:
            cause = f"The reply would take {brief(num_bytes)} bytes, and the limit is {limit}."
            raise RequestError("response_too_large", cause, *remedies, raise_limit("max_response_bytes"))
