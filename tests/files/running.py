"""Run the file job, and read its output with the libraries that users have. Light to import, as children use it."""

import json
import multiprocessing
import os
import signal
import sys
from dataclasses import dataclass

import h5py
import numpy as np
import pyarrow.parquet
import safetensors
from click.testing import CliRunner

from t5serve.errors import SetupError
from t5serve.files import chunks
from t5serve.files.command import encode

OUTPUTS = ["out.parquet", "out.h5", "out"]
FILE_EVENTS = ("os.mkdir", "os.remove", "os.rename", "os.rmdir")

# Children are forked from a process that has done the imports, so each starts in a few milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = [
    "t5serve.files.job",
    "t5serve.files.writers.parquet",
    "t5serve.files.writers.hdf5",
    "t5serve.model",
    "pandas",
]
PROCESSES.set_forkserver_preload(["pytest", __name__, *PRELOADED])  # each child imports the main script again


@dataclass
class CommandResult:
    status: int
    log: str


def run_job(*arguments):
    """In this process. A message that the command would end with is the log's last line, and gives the status 1."""
    result = CliRunner().invoke(encode, list(map(str, arguments)))
    if isinstance(result.exception, SetupError):
        return CommandResult(1, f"{result.output}Error: {result.exception}\n")
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return CommandResult(result.exit_code, result.output)


def start_job(arguments, folder=None, fatal_step=None):
    """In a child, in chunks of four records. It is killed just before its `fatal_step`th change to `folder`."""
    child = PROCESSES.Process(target=_run_in_child, args=(list(map(str, arguments)), str(folder), fatal_step))
    child.start()
    return child


def _run_in_child(arguments, folder, fatal_step):
    chunks.MAX_RECORDS = 4
    num_steps = 0

    def count_step(event, details):
        nonlocal num_steps
        is_change = event in FILE_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        # No run reads what another has left in the scratch folder, so only the moves out of it count.
        path = str(details[0]) if is_change else ""
        if path.startswith(folder) and (event == "os.rename" or "scratch/" not in path):
            num_steps += 1
            if num_steps == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_step)
    try:
        encode(arguments)
    except SetupError as error:
        sys.exit(f"Error: {error}")


def write_records(path, records):
    path.write_text("".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in records))
    return path


def listing(folder):
    return {path.name for path in folder.iterdir()}


def read_descriptions(path):
    """What the output says it is. A folder says it in every file."""
    if path.suffix == ".parquet":
        return [json.loads(pyarrow.parquet.read_metadata(path).metadata[b"t5serve"])]
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return [json.loads(file.attrs["t5serve"])]
    descriptions = set()
    for file_path in path.rglob("*.safetensors"):
        with safetensors.safe_open(file_path, "numpy") as file:
            descriptions.add(file.metadata()["t5serve"])
    return list(map(json.loads, descriptions))


def read_output(path):
    """Each id's tensors."""
    if path.suffix == ".parquet":
        found = {}
        for row in pyarrow.parquet.read_table(path).to_pylist():
            id = row["id"]
            while id in found:
                id += " again"
            found[id] = {name: value for name, value in row.items() if isinstance(value, list)}
        return found
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {entry.attrs["id"]: _read_entry(entry) for entry in file.values()}
    found = {}
    for file_path in path.rglob("*"):
        if file_path.is_file():
            with safetensors.safe_open(file_path, "numpy") as file:
                found[file.metadata()["id"]] = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return found


def read_rejects(output):
    path = output.with_name(output.name + ".rejects.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def assert_same_output(path, expected):
    found = read_output(path)
    assert found.keys() == expected.keys()
    if path.suffix == ".parquet":
        assert list(found) == list(expected)
    for id, tensors in expected.items():
        assert found[id].keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert np.shape(found[id][name]) == np.shape(tensor)
            np.testing.assert_allclose(found[id][name], tensor, rtol=0, atol=1e-5)


def _read_entry(entry):
    if isinstance(entry, h5py.Group):
        return {name: dataset[()] for name, dataset in entry.items()}
    return {"embedding" if entry.ndim == 1 else "encoding": entry[()]}
