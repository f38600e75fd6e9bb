"""What stands behind the shared methods: a server for `Client`, an engine for `Model`."""

from typing import Any, Literal, Protocol, Self

from t5serve.errors import Error
from t5serve.results import BiasResult

Route = Literal["encode", "decode", "rerank"]


class Pending(Protocol):
    """A request that is under way."""

    def result(self) -> list[Any]:
        """Waits for one result for each input, in the inputs' order. A refusal raises `Error`."""

    def cancel(self) -> object: ...


class Backend(Protocol):
    """Both kinds read the same JSON, so they take and refuse the same arguments."""

    def for_one_call(self) -> Self:
        """A backend that raises rather than mix the answers of two models."""

    def max_inputs(self) -> int: ...

    def submit(self, route: Route, body: bytes) -> Pending: ...

    def bias(self, query: dict[str, Any]) -> BiasResult: ...

    def info(self) -> dict[str, Any]: ...

    def refusal(self, message: str, param: str) -> Error:
        """This backend's kind of error, for a value that cannot even be sent."""

    def close(self) -> None: ...
