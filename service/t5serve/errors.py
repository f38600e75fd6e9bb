"""The failures that t5serve explains to its user. Anything else is a bug, and keeps its traceback."""

import reprlib
from typing import Literal

Code = Literal[
    "invalid_body",
    "invalid_api_key",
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


class Error(Exception):
    """A request was refused. `param` names the option at fault, and `index` the input.

    A message about one input starts with "Input" and its index.
    """

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, index: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.index = index


class RequestError(Exception):
    """One request fails. The message gives the cause, the limit and the remedy; `param` names the field."""

    def __init__(self, code: Code, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


def brief(value: object) -> str:
    """A user's value for a message: never a large input in full."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring, shortener.maxlist = 2, 64, 4
    return shortener.repr(value)
