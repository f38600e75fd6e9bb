"""What `Model` and `Client` each implement: how one request is started, and how its reply is received."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from t5serve_client.errors import Error

Route = Literal["encode", "decode", "rerank", "tokenize"]


@dataclass(frozen=True)
class Reply:
    # The results of the next inputs, or the error. A reranked text's result is its score, and bfloat16 tensors are
    # their bits, as uint16.
    outcome: list[Any] | Error
    model_id: str | None = None  # of the server that answered; it differs whenever the results may
    unknown_share: float = 0  # the fraction of the inputs' tokens that are <unk>


class Submission(ABC):
    """A request in flight."""

    @abstractmethod
    def receive(self) -> Reply:
        """Wait for the reply. If it has results for only the first inputs, the next call gives those that follow.

        An error's `index` counts from the first input that has had no result.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Drop the work that is left."""


class Backend(ABC):
    @abstractmethod
    def _submit(self, route: Route, fields: dict[str, Any]) -> Submission:
        """Start a request. Its fields are plain values: see inputs.py."""

    @property
    @abstractmethod
    def _max_inputs(self) -> int:
        """The most inputs that one request may have."""

    def _invalid_value(self, cause: str, param: str, index: int | None = None) -> Error:
        """The error for a value that cannot even be sent."""
        return Error(cause, "invalid_value", param, index)
