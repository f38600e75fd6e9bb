"""Tell the user what an export is doing: by a spinner on a terminal, and by a line now and then in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.status import Status
from rich.text import Text

SECONDS_BETWEEN_LINES = 10.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@dataclass
class _Step:
    title: str
    spinner: Status
    last_line_time: float


_steps: list[_Step] = []  # those in progress, the innermost last


@contextmanager
def step(title: str) -> Iterator[None]:
    start = time.monotonic()
    with console.status(Text(title)) as spinner:
        _steps.append(_Step(title, spinner, start))
        try:
            yield
        finally:
            _steps.pop()
    console.print(f"  {title}: {time.monotonic() - start:.1f} s")


def report(activity: str, done: float, total: float) -> None:
    """Show the current step's progress. The ComfyUI node reads the percentage at the end of the line."""
    if not _steps:
        return
    current = _steps[-1]
    line = f"{current.title}: {activity}, {done / total:.0%}"
    current.spinner.update(Text(line))
    now = time.monotonic()
    if not console.is_terminal and now - current.last_line_time >= SECONDS_BETWEEN_LINES:
        console.print(f"  {line}")
        current.last_line_time = now


def note(message: str) -> None:
    """Print something that the export assumed or left out, which the user should know."""
    console.print(f"  Note: {message}")
