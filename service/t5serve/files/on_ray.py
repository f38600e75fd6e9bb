"""The job's workers on Ray Data: a task reads chunks, a pool of models encodes them, and this process saves them.

Only this process's machine needs the input and the output. Ray restarts a worker that dies, and gives its chunks to
another.
"""

import logging
import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray.exceptions import RayTaskError

from t5serve.errors import SetupError
from t5serve.files.chunks import MAX_RECORDS, ChunkSize, Records
from t5serve.files.disk import open_private
from t5serve.files.encoder import Encoder
from t5serve.files.records import Chunk, ChunkResult
from t5serve.files.results import EncodeConfig
from t5serve.model import Model
from t5serve.settings import ModelSettings
from t5serve_client.errors import Error

CPUS_PER_MODEL = 4
SAMPLE = ChunkSize(MAX_RECORDS, 2**20)

# A row of Ray's dataset is one pickled chunk.
Row = dict[str, Any]


@dataclass(frozen=True)
class Pool:
    num_models: int
    num_cpus: int  # for each
    num_gpus: int


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker needs to make its encoder."""

    settings: ModelSettings
    encoder_class: type[Encoder]
    options: dict[str, Any]
    working_folder: Path = field(default_factory=Path.cwd)  # from which the settings' relative paths start

    def open_encoder(self) -> Encoder:
        """Open the model, which lasts as long as the worker's process."""
        with suppress(FileNotFoundError):  # another machine may lack it
            os.chdir(self.working_folder)
        return self.encoder_class(Model(**self.settings.model_dump(exclude_unset=True)), self.options)


def plan_pool(settings: ModelSettings, resources: dict[str, float]) -> Pool:
    """One model for each GPU, or else for each group of CPUs."""
    num_cpus, num_gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
    if settings.device.startswith("cuda") and not num_gpus:
        raise SetupError(f"--device is {settings.device}, and Ray has no GPU.")
    on_gpus = num_gpus > 0 and settings.device != "cpu"
    group = settings.threads or (1 if on_gpus else min(CPUS_PER_MODEL, max(num_cpus, 1)))
    if group > num_cpus:
        raise SetupError(f"A model needs {group} CPUs, and Ray has {num_cpus}. Lower --threads.")
    if on_gpus:
        return Pool(min(num_gpus, num_cpus // group), group, num_gpus=1)
    return Pool(num_cpus // group, group, num_gpus=0)


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Join the cluster at RAY_ADDRESS, or one that runs here. Without either, Ray starts on this machine."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield
    except RayTaskError as error:
        raise _unwrap(error) from None
    finally:
        ray.shutdown()


class RayEncoder:
    """An `Encoder` whose work is done by Ray's workers. It sizes their chunks by timing the model on `sample`."""

    def __init__(self, worker_config: WorkerConfig, sample: Records, scratch: Path) -> None:
        self._pool = plan_pool(worker_config.settings, ray.cluster_resources())
        self._worker_config = replace(worker_config, settings=_limit_to_pool(worker_config.settings, self._pool))
        self._chunks_file = scratch / "chunks"
        trial = ray.remote(num_cpus=self._pool.num_cpus, num_gpus=self._pool.num_gpus, max_calls=1)(_try_model)
        self.config, self._chunk_size = ray.get(trial.remote(self._worker_config, SAMPLE.take(sample)))

    def encode(self, records: Records) -> Iterator[ChunkResult]:
        if not _write_chunks(records, self._chunk_size, self._chunks_file):
            return
        _configure(ray.data.DataContext.get_current())
        this_machine = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        read_chunks = partial(_read_chunks, self._chunks_file)
        chunks = ray.data.from_items(["input"]).flat_map(read_chunks, num_cpus=0, label_selector=this_machine)
        results = chunks.map(
            Worker,
            fn_constructor_args=(self._worker_config, self.config),
            compute=ray.data.ActorPoolStrategy(size=self._pool.num_models),
            num_cpus=self._pool.num_cpus,
            num_gpus=self._pool.num_gpus,
        )
        for row in results.iter_rows():
            yield pickle.loads(row["chunk"])


class Worker:
    def __init__(self, worker_config: WorkerConfig, config: EncodeConfig) -> None:
        self._encoder = worker_config.open_encoder()
        self._config = config

    def __call__(self, row: Row) -> Row:
        if self._encoder.config != self._config:
            raise SetupError("Two of Ray's machines have different models. Give --model a bundle that all can read.")
        return {"chunk": pickle.dumps(self._encoder.encode_chunk(pickle.loads(row["chunk"])))}


def _try_model(worker_config: WorkerConfig, sample: Chunk) -> tuple[EncodeConfig, ChunkSize]:
    """Export the model once, check the options, and find the chunks' size, which then stays fixed."""
    encoder = worker_config.open_encoder()
    for result in encoder.encode(iter(sample.items())):
        if result.encoded and encoder.chunk_size.num_records <= 2 * len(result.encoded):
            break
    return encoder.config, encoder.chunk_size


def _write_chunks(records: Records, size: ChunkSize, path: Path) -> int:
    """Save the chunks, and count them. Ray's reader runs again if it dies, and must then get the same ones."""
    count = 0
    with open_private(path, "wb") as file:
        while chunk := size.take(records):
            pickle.dump(chunk, file)
            count += 1
    return count


def _read_chunks(path: Path, _: Row) -> Iterator[Row]:
    with path.open("rb") as file:
        while file.peek(1):
            yield {"chunk": pickle.dumps(pickle.load(file))}


def _limit_to_pool(settings: ModelSettings, pool: Pool) -> ModelSettings:
    """Limit a model to its threads, since Ray does not confine a process to CPUs. A worker sees only its own GPU."""
    changes = {"device": "cuda" if pool.num_gpus else "cpu", "threads": pool.num_cpus}
    return settings.model_copy(update=changes)


def _configure(context: ray.data.DataContext) -> None:
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # bytes, so that each chunk moves on at once
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "The minimum number of concurrent actors")  # a small input has few chunks


def _unwrap(error: BaseException) -> BaseException:
    """Take a worker's error out of the traceback that Ray wraps it in, if it is one that t5serve explains."""
    cause: BaseException | None = getattr(error, "cause", None)
    while cause is not None:
        if isinstance(cause, SetupError | Error):
            return cause
        cause = cause.__cause__
    return error
