"""The values that move through the job: a record, and then its tensors or the reason that it has none."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from t5serve_client.errors import brief
from t5serve_client.results import Tensor

# Tokenizing takes about 70 bytes for each character, even of a text that is then truncated.
MAX_RECORD_LENGTH = 4_000_000
TOO_LONG = f"has more than {MAX_RECORD_LENGTH:,} characters, which is too many even to cut. Split it."


@dataclass(frozen=True)
class Record:
    id: str
    text: str
    location: str  # starts a sentence about it, as "Line 7" does
    kept: dict[str, Any] = field(default_factory=dict)  # the values of --keep-columns

    @property
    def text_checksum(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogatepass")).hexdigest()[:32]

    def reject(self, error: str) -> "Reject":
        return Reject(self.id, f"{self.location} {error}")


@dataclass(frozen=True)
class Reject:
    id: str | None  # None if the record is too broken to tell
    reason: str

    def to_json(self) -> str:
        return json.dumps({"id": self.id, "reason": self.reason})


Item = Record | Reject


@dataclass(frozen=True)
class ModelOutput:
    """The tensors and counts of one text. A bfloat16 tensor is held as its bits, in uint16."""

    truncated: bool
    unknown_tokens: int
    tensors: dict[str, Tensor]
    # These two are for the progress display, and are not stored.
    num_tokens: int = 0  # pads included
    num_pads: int = 0

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


# Records that are encoded together, by their positions in the input.
Chunk = dict[int, Record]


@dataclass(frozen=True)
class ChunkResult:
    encoded: list[tuple[Record, ModelOutput]]
    rejects: dict[int, Reject]  # by position

    @property
    def num_records(self) -> int:
        return len(self.encoded) + len(self.rejects)

    @property
    def num_bytes(self) -> int:
        return sum(output.num_bytes for _, output in self.encoded)

    @property
    def num_encoded_characters(self) -> int:
        return sum(len(record.text) for record, _ in self.encoded)


def reject_if_unusable(item: Item) -> Item:
    """Reject a record that no output could hold, or that would take too much memory."""
    if isinstance(item, Reject):
        return item
    if not _is_storable(item.id):
        return item.reject(f"has the id {brief(item.id)}, which is not valid text.")
    for name, value in item.kept.items():
        if not _is_storable(as_text(value)):
            return item.reject(f"has {brief(value)} in the column {name!r}, which is not valid text.")
    if len(item.text) > MAX_RECORD_LENGTH:
        return item.reject(TOO_LONG)
    return item


def _is_storable(text: str) -> bool:
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def as_text(value: object) -> str:
    """Format a value for a place that holds only strings. Numbers, lists and objects are written as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int):  # every result has two, and json is slow to start
        return str(value).lower()
    if value is None or isinstance(value, float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    return str(value)
