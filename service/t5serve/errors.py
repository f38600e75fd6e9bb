"""The failures that t5serve explains to its user. Anything else is a bug, and keeps its traceback."""

import reprlib
from collections.abc import Callable, Container
from dataclasses import dataclass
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


class DeviceLost(Exception):
    """The device has failed in a way that only a new process can mend."""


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


@dataclass(frozen=True)
class Remedy:
    """What the user can do about a refusal."""

    advice: str  # starts with a verb, in lower case
    field: str | None = None  # it is offered only to a caller who can send this field
    setting: str | None = None  # it ends with this setting's name, as the caller would spell it


def raise_limit(setting: str) -> Remedy:
    return Remedy("raise", setting=setting)


class RequestError(Error):
    """A refusal in parts, so that each way into the engine can word the remedies that work there."""

    code: Code

    def __init__(
        self, code: Code, cause: str, *remedies: str | Remedy, param: str | None = None, index: int | None = None
    ) -> None:
        self.cause = cause
        self.remedies = [Remedy(remedy) if isinstance(remedy, str) else remedy for remedy in remedies]
        super().__init__(self.explain(None, lambda setting: f"the model's {setting} option"), code, param, index)

    def explain(self, fields: Container[str] | None, spell_setting: Callable[[str], str]) -> str:
        """The cause and the remedies, for a caller who can send `fields`. None stands for all."""
        offered = []
        for remedy in self.remedies:
            if remedy.setting is not None:
                offered.append(f"{remedy.advice} {spell_setting(remedy.setting)}")
            elif remedy.field is None or fields is None or remedy.field in fields:
                offered.append(remedy.advice)
        if not offered:
            return self.cause
        if len(offered) > 1:
            offered[-1] = f"or {offered[-1]}"
        sentence = ", ".join(offered)
        return f"{self.cause} {sentence[0].upper()}{sentence[1:]}."


def brief(value: object) -> str:
    """A user's value for a message: never a large input in full."""
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    shortener.maxstring = 64
    shortener.maxlist = 4
    return shortener.repr(value)
