"""Open the jobs of earlier releases. A job runs these steps first, and no other module needs the older formats.

Formats 1 and 2 recorded no checksum of a whole file. Format 2 has one for each result. Format 1 has only each result's
id, and in its state a checksum of the whole input.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np

from t5serve.files.chunks import Records
from t5serve.files.disk import PRIVATE_FOLDER, file_checksum, set_mode
from t5serve.files.index import Index
from t5serve.files.records import ChunkResult, Item, ModelOutput, Record, Reject
from t5serve.files.results import DESCRIPTION, EncodeConfig, Labels, StoredResult, Tensors, load_output, load_result
from t5serve.files.state import JobState
from t5serve.files.workspace import LOCK_CONTENT, Workspace
from t5serve.files.writers.writer import Conflict, LocatedResult, Writer
from t5serve_client.results import Tensor

FORMAT_1_LABELS = {"id", "truncated", "unknown_tokens"}
FORMAT_1_LEFTOVERS = ("rejects.jsonl", "job.json.tmp", "output")

NUM_RESULTS_COMPARED = 4
# The largest relative error between two migrations of one bundle. Except in fp32, each may round in its own way.
FP32_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.05


def migrate_workspace(workspace: Workspace) -> None:
    """Bring the files beside OUTPUT into the shape that today's job expects."""
    finished, unfinished = workspace.finished, workspace.unfinished
    for state in filter(None, (finished, unfinished)):
        if state.format_version == 1:
            state.format_1 = state.model_copy(deep=True)
        if state.format_version < 3 and _holds_rejects(workspace.rejects, state.rejected):
            workspace.checksums.rejects.append(file_checksum(workspace.rejects))
    if unfinished is None or unfinished.format_version >= 3:
        return

    set_mode(workspace.partial, PRIVATE_FOLDER)
    if unfinished.format_version == 1:
        for name in FORMAT_1_LEFTOVERS:
            if (workspace.partial / name).is_file():
                (workspace.partial / name).unlink()
        if workspace.lock.stat().st_size == 0:
            workspace.lock.write_bytes(LOCK_CONTENT)
    elif finished or not unfinished.format_1:
        with suppress(OSError):  # format 2 moved a folder into the workspace to update it, with the user's own files
            workspace.new_output.rename(workspace.output)


def _holds_rejects(path: Path, count: int) -> bool:
    """Whether the file has `count` lines, and each is a reject to the byte."""
    if not count or not path.is_file():
        return False
    with path.open("rb") as file:
        for line in file:
            count -= 1
            try:
                if line != f"{Reject(**json.loads(line)).to_json()}\n".encode():
                    return False
            except (ValueError, TypeError):
                return False
    return count == 0


class Format1Loader:
    """Loads results in format 1 too. If the input is the same as then, an id leads to the text that was encoded."""

    def __init__(self, state: JobState, workspace: Workspace, index: Index, is_fasta: bool) -> None:
        self._workspace = workspace
        self._index = index
        self._is_fasta = is_fasta
        identity = state.identity
        options = identity.options | ({"alphabet": "protein"} if is_fasta else {})
        self._config = EncodeConfig(identity.model, identity.fingerprint, options, format_version=1)
        self._texts = sqlite3.connect("")  # a temporary file
        self._texts.execute("CREATE TABLE texts (id TEXT, checksum TEXT, UNIQUE (id, checksum))")

        self._has_same_input = False
        for is_numbered in (False, True):  # format 1 numbered the records of a table whose ids are in `_id`
            if not self._has_same_input and self._input_checksum(is_numbered) == identity.input_checksum:
                self._has_same_input = True
                self._add_texts(is_numbered, num_saved=state.written + state.rejected)
        earlier = workspace.earlier_state
        if self._has_same_input and earlier and earlier.format_version == 1:
            earlier.identity.input_checksum = index.input_checksum

    def __call__(self, labels: Labels, tensors: Tensors) -> StoredResult:
        """The result's `text_checksum` is empty if its text is unknown. It is then encoded again."""
        if DESCRIPTION in labels or labels.keys() != FORMAT_1_LABELS:
            return load_result(labels, tensors)
        if self._workspace.finished and not self._has_same_input:
            raise Conflict(
                f"{self._workspace.output} is from an earlier release, with no checksums, and the input has changed. "
                "To keep its results, run --update once with the earlier input. To replace it, add --overwrite."
            )
        id = str(labels["id"])
        texts = self._texts.execute("SELECT checksum FROM texts WHERE id = ? LIMIT 2", [id]).fetchall()
        return StoredResult(id, load_output(labels, tensors), texts[0][0] if len(texts) == 1 else "", self._config)

    def _input_checksum(self, is_numbered: bool) -> str:
        input_hash = hashlib.sha256()
        for position, item, _ in self._index.items():
            text = None
            if isinstance(item, Record):
                text = item.text.upper() if self._is_fasta else item.text
            input_hash.update(ascii((_format_1_id(position, item, is_numbered), text)).encode())
        return input_hash.hexdigest()

    def _add_texts(self, is_numbered: bool, num_saved: int) -> None:
        """Results after the first `num_saved` records may not have reached the disk whole."""
        for position, item, is_accepted in islice(self._index.items(), num_saved):
            if is_accepted and isinstance(item, Record):
                values = [_format_1_id(position, item, is_numbered), item.text_checksum]
                self._texts.execute("INSERT OR IGNORE INTO texts VALUES (?, ?)", values)


def _format_1_id(position: int, item: Item, is_numbered: bool) -> str | None:
    return str(position) if is_numbered and item.id is not None else item.id


def find_other_fingerprints(
    config: EncodeConfig, writer: Writer, encode: Callable[[Records], Iterator[ChunkResult]]
) -> tuple[str, ...]:
    """Find the fingerprint that an earlier migration of this job's bundle had, if stored results name one.

    Format 2 did not record which bundle its own was migrated from. So a few of its texts are encoded again, and the
    model counts as the same if it has the same name and gives the same numbers.
    """

    def may_be_this_model(located: LocatedResult) -> bool:
        stored = located[1].config
        return stored.format_version == 2 and stored.model == config.model and not stored.has_same_model(config)

    if not config.migrated_from:
        return ()
    results: dict[str, StoredResult] = {}
    records: list[Record] = []
    with closing(writer.read_staged()) as staged, closing(writer.read_output()) as published, suppress(Conflict):
        for _, result in chain(takewhile(may_be_this_model, staged), takewhile(may_be_this_model, published)):
            if record := writer.index.record_with_text(result.text_checksum):
                results[record.text] = result
                records.append(record)
            if len(records) == NUM_RESULTS_COMPARED:
                break
    tolerance = FP32_TOLERANCE if config.model.endswith("fp32") else ROUNDED_TOLERANCE
    encoded = [pair for chunk in encode(enumerate(records)) for pair in chunk.encoded]
    if encoded and all(_is_close(output, results[record.text].output, tolerance) for record, output in encoded):
        return tuple({result.config.fingerprint for result in results.values()})
    return ()


def _is_close(new: ModelOutput, old: ModelOutput, tolerance: float) -> bool:
    for name, tensor in new.tensors.items():
        if name not in old.tensors or old.tensors[name].shape != tensor.shape:
            return False
        expected = _as_float32(old.tensors[name])
        if not np.linalg.norm(_as_float32(tensor) - expected) <= tolerance * np.linalg.norm(expected):
            return False
    return True


def _as_float32(tensor: Tensor) -> Tensor:
    if tensor.dtype == np.uint16:  # bfloat16
        return (tensor.astype(np.uint32) << 16).view(np.float32)
    return tensor.astype(np.float32)
