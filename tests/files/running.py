"""Run the file job, and read its output with the libraries that users have. Light to import, as children use it."""

import json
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
from t5serve.files import windows
from t5serve.files.command import encode

FORMS = ["out.parquet", "out.h5", "out"]
FILE_EVENTS = ("open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate")


@dataclass
class Ran:
    status: int
    log: str


def run_job(*arguments):
    """In this process. A message that the command would end with is the log's last line, and gives the status 1."""
    result = CliRunner().invoke(encode, list(map(str, arguments)))
    if isinstance(result.exception, SetupError):
        return Ran(1, f"{result.output}Error: {result.exception}\n")
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return Ran(result.exit_code, result.output)


def run_in_child(arguments, folder=None, fatal_step=None):
    """In windows of four records. It is killed just before its `fatal_step`th operation on a file in `folder`."""
    windows.MOST_ITEMS = 4
    num_steps = 0

    def count_step(event, details):
        nonlocal num_steps
        # shutil.rmtree names files relative to their folder.
        if event in FILE_EVENTS and (event != "open" or str(details[0]).startswith(str(folder))):
            num_steps += 1
            if num_steps == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_step)
    sys.exit(run_job(*arguments).status)


def read_output(path):
    """Each id's tensors."""
    if path.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(path).drop_columns(["truncated", "unknown_tokens"]).to_pylist()
        return {row.pop("id"): row for row in rows}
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
    lines = output.with_name(output.name + ".rejects.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def assert_same_output(path, expected):
    found = read_output(path)
    assert found.keys() == expected.keys()
    if path.suffix == ".parquet":
        assert pyarrow.parquet.read_table(path)["id"].to_pylist() == list(expected)
    for id, tensors in expected.items():
        assert found[id].keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert np.shape(found[id][name]) == np.shape(tensor)
            np.testing.assert_allclose(found[id][name], tensor, rtol=0, atol=1e-5)


def _read_entry(entry):
    if isinstance(entry, h5py.Group):
        return {name: dataset[()] for name, dataset in entry.items()}
    return {"embedding" if entry.ndim == 1 else "encoding": entry[()]}
