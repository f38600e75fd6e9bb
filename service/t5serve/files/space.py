"""Estimate the disk space that a job needs from its first results, so that it does not fill the disk a day later."""

import shutil

from pydantic import ByteSize

from t5serve.errors import SetupError
from t5serve.files.records import ChunkResult
from t5serve.files.writers.writer import Writer


class SpaceCheck:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._total_records, self._total_characters = writer.index.pending_totals()
        self._earlier_bytes = writer.index.entry_totals().num_bytes
        self._num_records = 0
        self._num_characters = 0
        self._num_bytes = 0

    def add(self, chunk: ChunkResult) -> None:
        """Count a chunk, and raise if the rest of the job cannot fit."""
        self._num_records += chunk.num_records
        self._num_characters += chunk.num_encoded_characters
        self._num_bytes += chunk.num_bytes

        # Some results have one size for every record, and some grow with the text. Take the lower estimate.
        growth_by_records = self._total_records / self._num_records
        growth_by_characters = max(self._total_characters, 1) / max(self._num_characters, 1)
        new_bytes = self._num_bytes * min(growth_by_records, growth_by_characters)
        needed = new_bytes - self._num_bytes
        if self._writer.COPIES_RESULTS and self._num_bytes:
            needed += self._earlier_bytes + new_bytes

        free = shutil.disk_usage(self._writer.workspace.partial).free
        if needed > free:
            advice = "Make room, and the same command goes on. Smaller results, as with --dtype float16, need less"
            if self._writer.COPIES_RESULTS:
                advice += ", and a folder as --output needs half"
            raise SetupError(
                f"{self._writer.path} will need about {_format(needed)} more, and its disk has {_format(free)} free. "
                f"{advice}."
            )


def _format(num_bytes: float) -> str:
    return ByteSize(num_bytes).human_readable(decimal=True, separator=" ")
