"""The failures that t5serve explains to its user. Anything else is a bug, and keeps its traceback."""

from typing import Literal

from t5serve_client.errors import Error, Remedy

Code = Literal[
    "invalid_body",
    "invalid_api_key",
    "foreign_site",
    "not_found",
    "method_not_allowed",
    "body_too_large",
    "input_too_long",
    "too_many_inputs",
    "response_too_large",
    "unsupported_output",
    "invalid_value",
    "overloaded",
    "caller_left",
    "inference_failed",
    "internal_error",
    "unavailable",
]


class SetupError(Exception):
    """A command cannot go on. The command line prints the message and exits."""


class DeviceLost(Exception):
    """The device has failed in a way that only a new process can mend."""


class RequestError(Error):
    """A request was refused or has failed. With an `index`, the cause is the rest of a sentence about that input."""

    code: Code

    def __init__(
        self, code: Code, cause: str, *remedies: str | Remedy, param: str | None = None, index: int | None = None
    ) -> None:
        listed = [Remedy(remedy) if isinstance(remedy, str) else remedy for remedy in remedies]
        super().__init__(cause, code, param, index, listed)


def raise_limit(setting: str) -> Remedy:
    return Remedy("raise {}", setting=setting)
