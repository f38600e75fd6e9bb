"""Errors hold data, and are worded only when shown, in the reader's terms: Python keywords, JSON fields or flags."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

OptionValue = str | bool | None
# From an option's name and value to the way in which a caller writes them. None if the caller has no such option.
SpellOption = Callable[[str, OptionValue], str | None]


@dataclass(frozen=True)
class Remedy:
    """What the user can do about an error."""

    advice: str  # starts with a verb, in lower case; {} stands for the option or the setting
    option: str | None = None  # of a request; the remedy is offered only to a caller who has it
    value: OptionValue = None  # for that option
    setting: str | None = None  # of the server or the model


class Error(Exception):
    """A request was refused. `param` names the option at fault, and `index` the input.

    With an `index`, `cause` is the rest of a sentence about that input, such as "has no tokens."
    """

    edit: int | None = None  # the index in `edits` of the one at fault

    def __init__(
        self,
        cause: str,
        code: str | None = None,
        param: str | None = None,
        index: int | None = None,
        remedies: Sequence[Remedy] = (),
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.code = code
        self.param = param
        self.index = index
        self.remedies = remedies

    def __str__(self) -> str:
        return self.subject + self.explain(_spell_keyword, self.spell_setting)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the attributes. By default pickle calls the constructor, which differs between subclasses."""
        return Exception.__new__, (type(self), self.cause), vars(self)

    @property
    def subject(self) -> str:
        """The words before the cause, which name the edit or the input."""
        edit = "" if self.edit is None else f"edits[{self.edit}]: "
        return edit if self.index is None else f"{edit}Input {self.index} "

    @staticmethod
    def spell_setting(setting: str) -> str:
        return f"the model's {setting} option"

    def explain(self, spell_option: SpellOption, spell_setting: Callable[[str], str]) -> str:
        """The cause, and the remedies that this caller can take."""
        offered = []
        for remedy in self.remedies:
            if remedy.setting is not None:
                offered.append(remedy.advice.replace("{}", spell_setting(remedy.setting)))
            elif remedy.option is None:
                offered.append(remedy.advice)
            elif spelled := spell_option(remedy.option, remedy.value):
                offered.append(remedy.advice.replace("{}", spelled))
        if not offered:
            return self.cause
        if len(offered) > 1:
            offered[-1] = f"or {offered[-1]}"
        sentence = ", ".join(offered)
        return f"{self.cause} {sentence[0].upper()}{sentence[1:]}."


class ServerError(Error):
    """What `Client` raises. `status` is None if the server could not be reached, or changed its model."""

    def __init__(
        self,
        cause: str,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        index: int | None = None,
        remedies: Sequence[Remedy] = (),
    ) -> None:
        super().__init__(cause, code, param, index, remedies)
        self.status = status

    @staticmethod
    def spell_setting(setting: str) -> str:
        return f"the server's --{setting.replace('_', '-')}"


def _spell_keyword(option: str, value: OptionValue) -> str:
    return option if value is None else f"{option}={value!r}"


def brief(value: object) -> str:
    """A short repr of a user's value, for a message."""
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    shortener.maxstring = 64
    shortener.maxlist = 4
    return shortener.repr(value)
