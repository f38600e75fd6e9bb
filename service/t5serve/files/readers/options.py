"""What the user has said about the input, and how a reader tells the user what it assumed."""

from dataclasses import dataclass
from typing import Literal

import click

DEFAULT_ENCODING = "UTF-8"

Quoting = Literal["csv", "none"]


@dataclass(frozen=True)
class ReaderOptions:
    """The flags of the command that are about its input."""

    text_column: str = "text"
    id_column: str | None = None
    keep_columns: tuple[str, ...] = ()
    no_header: bool = False
    delimiter: str | None = None
    quoting: Quoting | None = None
    encoding: str | None = None
    alphabet: Literal["protein"] | None = None


def note(message: str) -> None:
    click.echo(f"Note: {message}", err=True)
