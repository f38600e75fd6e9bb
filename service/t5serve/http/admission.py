"""Decide whether there is room for a request: for its reply within the limit, and for its bytes in memory."""

import json
import threading
from collections.abc import Sequence
from typing import Literal

import numpy as np

from t5serve.engine.cost import BYTES_PER_TARGET_TOKEN, FEWER_TEXTS, MemoryEstimate
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.errors import RequestError, raise_limit
from t5serve_client.errors import Remedy, brief

ResponseFormat = Literal["json", "base64", "safetensors"]  # how a reply's tensors are written

JSON_BYTES_PER_VALUE = 16  # a number's digits, and the tensor that it is written from
METADATA_BYTES_PER_TASK = 2500  # a result's field names, and the names and shapes of its tensors
MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # the library reads no longer one
# This much of each request is not counted, so that large replies in flight never lock small requests out.
FREE_BYTES = 65536


class Admission:
    """Sizes replies, and holds them to a server's limits."""

    def __init__(self, engine: Engine) -> None:
        self.budget = MemoryBudget(engine.limits.max_inflight_bytes)
        self._limits = engine.limits
        self._token_bytes = np.array([_token_bytes(name, id_) for id_, name in enumerate(engine.vocabulary())])

    def metadata_bytes(self, estimate: MemoryEstimate, num_tasks: int) -> int:
        """A close upper bound on all of a reply but its tensors, as text."""
        num_bytes = num_tasks * METADATA_BYTES_PER_TASK
        num_bytes += (estimate.num_target_tokens + estimate.num_top_tokens) * BYTES_PER_TARGET_TOKEN
        for tokens in estimate.inputs:
            per_token = 0 if tokens.mask is None else len("1,")
            if tokens.offsets is not None:
                per_token += len("[,],") + 2 * len(str(tokens.offsets.max()))
            num_bytes += int(self._token_bytes[tokens.ids].sum()) + per_token * len(tokens.ids)
        return num_bytes

    def admit(
        self, estimate: MemoryEstimate, metadata_bytes: int, response_format: ResponseFormat, memory: "Reservation"
    ) -> None:
        """Refuse a request whose reply is too large, or for which there is no memory now. Else reserve its memory."""
        if response_format == "safetensors" and metadata_bytes > MAX_SAFETENSORS_HEADER_BYTES:
            cause = (
                f"The reply's tokens, ids and offsets would take over {MAX_SAFETENSORS_HEADER_BYTES} bytes, "
                "which is all that safetensors has room for."
            )
            raise RequestError("response_too_large", cause, FEWER_TEXTS)
        reply_bytes = estimate.result_bytes(JSON_BYTES_PER_VALUE if response_format == "json" else None)
        check_reply_size(reply_bytes, self._limits, estimate.remedies)
        memory.reserve(reply_bytes + metadata_bytes + estimate.working_bytes)


def _token_bytes(name: str, id_: int) -> int:
    """The size of a token's name and id, in JSON that is itself a string in JSON."""
    name_bytes = len(name.encode())
    if not name.isprintable() or '"' in name or "\\" in name:
        name_bytes = len(json.dumps(json.dumps(name)))
    return name_bytes + len(f'\\"\\",{id_},')


def check_reply_size(num_bytes: int, limits: Limits, remedies: Sequence[str | Remedy]) -> None:
    if num_bytes > limits.max_response_bytes:
        cause = f"The reply would take {brief(num_bytes)} bytes, and the limit is {limits.max_response_bytes}."
        raise RequestError("response_too_large", cause, *remedies, raise_limit("max_response_bytes"))


class MemoryBudget:
    """The bytes that all requests in flight may hold together."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self.lock = threading.Lock()


class Reservation:
    """One request's share of the budget, from its body's first byte to its reply's last."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._requested_bytes = 0
        self._held_bytes = 0
        self._is_released = False

    def reserve(self, num_bytes: int) -> None:
        """Reserve more bytes, before they are used. A request that is alone gets what it asks for.

        After `release` this raises, which stops a thread that still works for the request.
        """
        budget = self._budget
        with budget.lock:
            if self._is_released:
                raise RequestError("caller_left", "The caller has left.")
            self._requested_bytes += num_bytes
            more = self._requested_bytes - FREE_BYTES - self._held_bytes
            if more <= 0:
                return
            is_alone = budget.held_bytes == self._held_bytes
            if not is_alone and budget.held_bytes + more > budget.max_bytes:
                cause = (
                    f"Requests in flight hold {budget.held_bytes} bytes, this one needs {more} more, "
                    f"and the limit is {budget.max_bytes}."
                )
                raise RequestError("overloaded", cause, "try again shortly", raise_limit("max_inflight_bytes"))
            budget.held_bytes += more
            self._held_bytes += more

    def release(self) -> None:
        with self._budget.lock:
            self._is_released = True
            self._budget.held_bytes -= self._held_bytes
            self._held_bytes = 0
