"""Split the records into chunks of about two seconds' work. A chunk is what is sorted by length, saved, or lost."""

from collections.abc import Iterator
from dataclasses import dataclass

from t5serve.files.records import Chunk, ChunkResult, Record

CHUNK_SECONDS = 2
CHUNK_BYTES = 64 * 2**20  # of results
MAX_RECORDS = 8192
MAX_GROWTH = 8

Records = Iterator[tuple[int, Record]]  # each with its position in the input


@dataclass(frozen=True)
class ChunkSize:
    """A chunk ends at whichever limit it reaches first. The first is small, since the model may be slow."""

    num_records: int = 8
    num_characters: int = 512

    def take(self, records: Records) -> Chunk:
        chunk = {}
        num_characters = 0
        for position, record in records:
            chunk[position] = record
            num_characters += len(record.text)
            if len(chunk) >= self.num_records or num_characters > self.num_characters:
                break
        return chunk

    def adjusted(self, result: ChunkResult, seconds: float) -> "ChunkSize":
        """The size that a chunk should have had.

        That is judged by the records that were encoded. A reject is quick, and tells nothing about the model's speed.
        """
        if not result.encoded:
            return self
        fullness = max(seconds / CHUNK_SECONDS, result.num_bytes / CHUNK_BYTES, 1 / MAX_GROWTH)
        num_records = min(round(len(result.encoded) / fullness), MAX_RECORDS)
        num_characters = round(result.num_encoded_characters / fullness)
        return ChunkSize(num_records, num_characters)
