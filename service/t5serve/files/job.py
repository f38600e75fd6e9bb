"""The whole job: read the input, open the model, encode the records that have no result, and write the output."""

import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from t5serve.errors import SetupError
from t5serve.files.encoder import Encoder, ProteinEncoder
from t5serve.files.index import Index
from t5serve.files.input import InputFile
from t5serve.files.migration import Format1Loader, find_other_fingerprints, migrate_workspace
from t5serve.files.progress import ProgressReporter
from t5serve.files.records import ChunkResult, Record, Reject
from t5serve.files.results import LABELS, TENSOR_NAMES
from t5serve.files.space import SpaceCheck
from t5serve.files.state import JobState
from t5serve.files.store import Mode, ResultStore
from t5serve.files.workspace import Workspace
from t5serve.files.writers.registry import writer_class_for
from t5serve.files.writers.writer import Writer
from t5serve.settings import ModelSettings
from t5serve_client.errors import brief

if TYPE_CHECKING:
    from t5serve.files.on_ray import RayEncoder


@dataclass(frozen=True)
class LocalModel:
    settings: ModelSettings
    on_ray: bool


@dataclass(frozen=True)
class RemoteModel:
    url: str
    api_key: str | None


@dataclass(frozen=True)
class FileJob:
    input: InputFile
    output: Path
    model: LocalModel | RemoteModel
    options: dict[str, Any]  # those of /encode
    mode: Mode

    def __post_init__(self) -> None:
        if self.input.is_fasta and "pad_to" in self.options:
            raise SetupError("--pad-to does not go with FASTA, whose encodings have one row for each residue.")
        for name in self.input.options.keep_columns:
            if name in (*LABELS, "original_id", *TENSOR_NAMES):
                raise SetupError(f"--keep-columns cannot keep {name!r}, since the output uses that name itself.")


def run(job: FileJob) -> JobState:
    writer_class = writer_class_for(job.output, job.options.get("dtype"))
    workspace = Workspace(job.output, job.input.path)
    with workspace.open(), _explain_interruptions(job.output), closing(Index(workspace.scratch / "index")) as index:
        migrate_workspace(workspace)
        workspace.check_rejects(overwrite=job.mode == "overwrite")
        writer = writer_class(workspace, index)
        _read_input(job.input, writer)
        with _open_encoder(job, index, workspace.scratch) as encoder:
            store = _open_store(job, writer, encoder)
            with ProgressReporter(index.num_items, store.state, is_resumed=bool(workspace.unfinished)) as progress:
                progress.show_rejects(index.rejects())
                _save_all(encoder.encode(index.pending()), store, writer, progress)
                has_changed = store.finish(progress.count_written)
    progress.show_summary(job.output, workspace.rejects, has_changed)
    return store.state


def _read_input(input: InputFile, writer: Writer) -> None:
    """Copy the input into the index. An error that spoils the whole file shows here, and not after hours of work."""
    for item in input.items():
        position = writer.index.add_item(item)
        reject = item if isinstance(item, Reject) else _add_record(position, item, writer)
        if reject is not None:
            writer.index.add_reject(position, reject)


def _add_record(position: int, record: Record, writer: Writer) -> Reject | None:
    """Add a record to the index, with its name in the output if it needs one."""
    names = writer.names(record.id)
    if names is None:
        writer.index.add_record(position, record)
        return None
    for name in names:
        taken_as = writer.index.name_with_key(writer.name_key(name))
        if taken_as is None:
            writer.index.add_record(position, record, name, writer.name_key(name))
            return None
        if taken_as == name:
            return record.reject(f"has a duplicate id: an earlier record has the name {brief(name)}.")
    return record.reject(f"has an id of {len(record.id)} characters, which is too long for a file's name.")


@contextmanager
def _open_encoder(job: FileJob, index: Index, scratch: Path) -> Iterator["Encoder | RayEncoder"]:
    encoder_class = ProteinEncoder if job.input.is_fasta else Encoder
    match job.model:
        case LocalModel(settings, on_ray=True):
            from t5serve.files.on_ray import RayEncoder, WorkerConfig, connect_to_ray

            with connect_to_ray():
                yield RayEncoder(WorkerConfig(settings, encoder_class, job.options), index.sample(), scratch)
        case LocalModel(settings):
            from t5serve.model import Model

            with Model(**settings.model_dump(exclude_unset=True)) as model:
                yield encoder_class(model, job.options)
        case RemoteModel(url, api_key):
            from t5serve_client.client import Client

            with Client(url, api_key=api_key) as client:
                fingerprint = client.info()["bundle_fingerprint"]
            with Client(url, api_key=api_key, fingerprint=fingerprint) as client:
                yield encoder_class(client, job.options)


def _open_store(job: FileJob, writer: Writer, encoder: "Encoder | RayEncoder") -> ResultStore:
    config = replace(encoder.config, kept_columns=job.input.options.keep_columns)
    earlier = writer.workspace.earlier_state
    if earlier and earlier.format_1 and job.mode != "overwrite":
        writer.load_result = Format1Loader(earlier.format_1, writer.workspace, writer.index, job.input.is_fasta)
    store = ResultStore(writer, config, find_other_fingerprints(config, writer, encoder.encode))
    store.open(job.mode)
    return store


def _save_all(chunks: Iterable[ChunkResult], store: ResultStore, writer: Writer, progress: ProgressReporter) -> None:
    """Save each chunk on another thread, while the next one is encoded."""
    space = SpaceCheck(writer)
    with ThreadPoolExecutor(1, "writer") as executor:
        saving = None
        for chunk in chunks:
            if saving is not None:
                store.add_staged(saving.result())
            saving = executor.submit(store.stage, chunk)
            for position, reject in chunk.rejects.items():
                writer.index.add_reject(position, reject)
            progress.add(chunk)
            space.add(chunk)
        if saving is not None:
            store.add_staged(saving.result())


@contextmanager
def _explain_interruptions(output: Path) -> Iterator[None]:
    advice = "The same command goes on from the last record that was saved."
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise SetupError(f"Cannot finish {output}: {error}. {advice}") from None
    except KeyboardInterrupt:
        raise SetupError(f"Stopped. {advice}") from None
