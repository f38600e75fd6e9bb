"""What the job tells its user, on standard error: progress, early warnings, and the final counts."""

import time
from collections.abc import Iterable
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from t5serve.files.records import ChunkResult, Reject
from t5serve.files.state import JobState
from t5serve_client.methods import SUSPICIOUS_UNKNOWN_SHARE

SECONDS_BETWEEN_LINES = 30  # in a log, where no bar can be drawn
NUM_REJECTS_SHOWN = 3


class ProgressReporter:
    def __init__(self, num_items: int, state: JobState, is_resumed: bool) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        columns = (BarColumn(20), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._state = state
        self._is_resumed = is_resumed
        self._num_items = num_items
        self._num_done = self._num_done_before = state.written + state.rejected
        self._task = self._bar.add_task("Starting", total=num_items, completed=self._num_done)
        self._num_tokens = 0
        self._num_written = 0
        self._num_rejects_shown = 0
        self._has_warned = False
        self._start = time.monotonic()
        self._next_line = self._start

    def __enter__(self) -> Self:
        if self._state.written:
            verb = "Going on after" if self._is_resumed else "Keeping the results of"
            self._console.print(f"{verb} {self._state.written:,} of {self._num_items:,} records.")
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def add(self, chunk: ChunkResult) -> None:
        self._num_done += chunk.num_records
        self._num_tokens += sum(output.num_tokens for _, output in chunk.encoded)
        self._warn_of_unknown_tokens(chunk)
        self.show_rejects(chunk.rejects.values())
        self._show_progress()

    def show_rejects(self, rejects: Iterable[Reject]) -> None:
        for reject in islice(rejects, NUM_REJECTS_SHOWN - self._num_rejects_shown):
            self._num_rejects_shown += 1
            self._console.print(f"Rejected: {reject.to_json()}")

    def count_written(self) -> None:
        self._num_written += 1
        self._bar.update(self._task, description="Writing the output", completed=self._num_written)

    def show_summary(self, output: Path, rejects: Path, has_changed: bool) -> None:
        state = self._state
        if not has_changed:
            self._console.print("This job has finished before.")
        counts = f"{output}: {state.written:,} written, {state.truncated:,} cut, {state.rejected:,} rejected."
        self._console.print(f"{counts} The reasons are in {rejects}." if state.rejected else counts)

    def _show_progress(self) -> None:
        now = time.monotonic()
        seconds = now - self._start
        rate = (self._num_done - self._num_done_before) / seconds
        time_left = timedelta(seconds=round((self._num_items - self._num_done) / rate))
        status = (
            f"{self._num_done:,} of {self._num_items:,} records, "
            f"{rate:,.1f}/s ({self._num_tokens / seconds:,.0f} tokens/s), {time_left} left"
        )
        self._bar.update(self._task, description=status, completed=self._num_done)
        if not self._console.is_interactive and now >= self._next_line:
            self._console.print(status)
            self._next_line = now + SECONDS_BETWEEN_LINES

    def _warn_of_unknown_tokens(self, chunk: ChunkResult) -> None:
        num_unknown = sum(output.unknown_tokens for _, output in chunk.encoded)
        num_tokens = sum(output.num_tokens - output.num_pads for _, output in chunk.encoded)
        if self._has_warned or num_unknown <= SUSPICIOUS_UNKNOWN_SHARE * num_tokens:
            return
        self._has_warned = True
        self._console.print(
            f"Warning: {num_unknown / num_tokens:.0%} of the tokens in the last {len(chunk.encoded)} records "
            "are <unk>, so the model cannot read them. Does it know their language? Proteins belong in a FASTA file."
        )
