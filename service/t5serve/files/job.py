"""The whole job: survey the input, open the model, encode what is not done yet, and put the output in its place."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import click

from t5serve.client.backend import Backend
from t5serve.errors import SetupError
from t5serve.files.encoder import Encoder, ProteinEncoder, Setup
from t5serve.files.input import Input
from t5serve.files.output import Identity, Output, State
from t5serve.files.records import Finished, Item
from t5serve.files.report import Report, summary
from t5serve.files.windows import encode_in_windows
from t5serve.files.writers.forms import Form, choose_form

# Reads the items from the start each time that it is called, so that another process can do the reading.
ReadItems = Callable[[], Iterator[Item]]


@dataclass(frozen=True)
class Job:
    input: Input
    output: Path
    options: dict[str, Any]  # those of /encode
    overwrite: bool

    def __post_init__(self) -> None:
        if self.output == self.input.path:
            raise SetupError(f"{self.output} is the input. Choose another --output.")
        if self.input.is_fasta and "pad_to" in self.options:
            raise SetupError("--pad-to does not go with FASTA, whose encodings have one row for each residue.")

    def make_encoder(self, backend: Backend) -> Encoder:
        if self.input.is_fasta:
            return ProteinEncoder(backend, self.options)
        return Encoder(backend, self.options)


class Workers(Protocol):
    """Where the model runs: on one backend, or on Ray."""

    setup: Setup

    def encode(self, read_items: ReadItems) -> Iterator[Finished]: ...


OpenWorkers = Callable[[Job], AbstractContextManager[Workers]]


def run(job: Job, open_workers: OpenWorkers) -> State:
    form = choose_form(job.output, job.options.get("dtype"))
    output = Output(job.output, form, job.overwrite)
    with output.claimed():
        survey = job.input.survey()
        with open_workers(job) as workers:
            state = output.open(Identity(input_checksum=survey.checksum, **vars(workers.setup)))
            if output.exists():
                click.echo("This job has finished before.", err=True)
            else:
                read_rest = partial(_read_after, job.input, survey.checksum, form, state.num_done)
                with Report(survey.num_items, state.num_done) as report, _explaining_how_to_go_on(output):
                    state = _save_all(workers.encode(read_rest), output, state, report)
                    output.finish(state, report.track_assembly)
    click.echo(summary(output, state), err=True)
    return state


class OneWorker:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.setup = encoder.setup

    def encode(self, read_items: ReadItems) -> Iterator[Finished]:
        return encode_in_windows(self._encoder, read_items())


@contextmanager
def open_one_worker(open_backend: Callable[[], Backend], job: Job) -> Iterator[Workers]:
    with closing(open_backend()) as backend:
        yield OneWorker(job.make_encoder(backend))


def _read_after(input: Input, checksum: str, form: Form, num_done: int) -> Iterator[Item]:
    """Those that are done are read too, since a later id may repeat one of theirs."""
    return islice(form.check_ids(input.read(checksum)), num_done, None)


def _save_all(windows: Iterable[Finished], output: Output, state: State, report: Report) -> State:
    """Another thread saves each window while the next one runs."""
    with ThreadPoolExecutor(1, "writer") as writer:
        saving = None
        for window in windows:
            if saving is not None:
                state = saving.result()
            saving = writer.submit(output.save, state, window)
            report.add(window)
        return state if saving is None else saving.result()


@contextmanager
def _explaining_how_to_go_on(output: Output) -> Iterator[None]:
    advice = "The same command goes on from the last record that was saved."
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot finish {output.path}: {error.strerror or error}. {advice}") from None
    except KeyboardInterrupt:
        raise SetupError(f"Stopped. {advice}") from None
