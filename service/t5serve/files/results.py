"""A result as it is stored, with the labels that say which text, model and options made it.

The job uses a stored result if its checksum holds, its config matches, and the input has its text. So resuming and
updating are the same work: encode the records that have no such result.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Any, Self

from t5serve.files.records import ModelOutput, Record, as_text
from t5serve.flags import flag_name
from t5serve_client.errors import brief
from t5serve_client.results import EncodeResult, Tensor

FORMAT_VERSION = 3
DESCRIPTION = "t5serve"  # the label under which each output says what it is
LABELS = (DESCRIPTION, "id", "truncated", "unknown_tokens", "checksum")
# A result's other fields describe its tokens, and are not stored.
TENSOR_NAMES = {field.name for field in fields(EncodeResult)} - {*LABELS, "tokens", "input_ids", "offsets"}
LENGTH_OPTIONS = ("truncate", "max_length")

Labels = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class EncodeConfig:
    """The model and the options of a job. Defaults are filled in, since a restarted server may have others."""

    model: str  # for people to read: the fingerprints decide
    fingerprint: str
    options: dict[str, Any]
    kept_columns: tuple[str, ...] = ()
    migrated_from: tuple[str, ...] = ()  # the bundle's fingerprints in older formats
    format_version: int = FORMAT_VERSION

    @cached_property
    def description(self) -> str:
        entries = asdict(self)
        if not self.migrated_from:
            del entries["migrated_from"]
        return json.dumps(entries, sort_keys=True)

    def has_same_model(self, other: Self) -> bool:
        """Two migrations of one bundle may differ in their rounding, and still share the original's fingerprint."""
        return not {self.fingerprint, *self.migrated_from}.isdisjoint({other.fingerprint, *other.migrated_from})

    def difference_from(self, earlier: Self) -> str | None:
        """Name what keeps this job from using a result of `earlier`, or return None if nothing does."""
        if not self.has_same_model(earlier):
            return f"another model, or another export of it ({earlier.model})"
        names = self.options.keys() | earlier.options.keys()
        if not earlier.options["truncate"] and earlier.options["max_length"] <= self.options["max_length"]:
            names -= set(LENGTH_OPTIONS)  # its texts were whole, and are whole now
        # The length options come last, since --window and --pad-to change max_length too.
        for name in sorted(names, key=lambda name: (name in LENGTH_OPTIONS, name)):
            then, now = earlier.options.get(name), self.options.get(name)
            if then != now:
                return f"another {flag_name(name)} ({_format_option(then)}, and now {_format_option(now)})"
        return None


@lru_cache(16)
def parse_description(description: str) -> EncodeConfig:
    entries = json.loads(description)
    lists = {name: tuple(entries.get(name, ())) for name in ("kept_columns", "migrated_from")}
    return EncodeConfig(**entries | lists)


def _format_option(value: object) -> str:
    return "not given" if value is None else brief(value)


@dataclass(frozen=True)
class StoredResult:
    id: str
    output: ModelOutput
    text_checksum: str
    config: EncodeConfig
    kept: dict[str, Any] = field(default_factory=dict)  # the values of --keep-columns

    @classmethod
    def of(cls, record: Record, output: ModelOutput, config: EncodeConfig) -> Self:
        return cls(record.id, output, record.text_checksum, config, record.kept)

    @cached_property
    def checksum(self) -> str:
        """The text's checksum, a hyphen, and a CRC of all that is stored."""
        output = self.output
        labels: list[object] = [self.id, output.truncated, output.unknown_tokens, self.text_checksum]
        labels.append(self.config.description)
        if self.config.format_version >= 3:
            labels += [sorted(output.tensors), sorted(labels_as_text(self.kept).items())]
        crc = zlib.crc32(json.dumps(labels).encode())
        for _, tensor in sorted(output.tensors.items()):
            crc = zlib.crc32(f"{tensor.dtype.str}{tensor.shape}".encode(), crc)
            crc = zlib.crc32(tensor.ravel().data, crc)
        return f"{self.text_checksum}-{crc:08x}"

    def labels(self) -> Labels:
        return {
            DESCRIPTION: self.config.description,
            "id": self.id,
            "truncated": self.output.truncated,
            "unknown_tokens": self.output.unknown_tokens,
            "checksum": self.checksum,
            **self.kept,
        }


def load_result(labels: Labels, tensors: Tensors) -> StoredResult:
    """Rebuild a result from what an output holds for it. Raises `ValueError` unless that is just as a job wrote it."""
    try:
        config = parse_description(labels[DESCRIPTION])
        text_checksum, _ = labels["checksum"].split("-")
        kept = {name: labels.get(name) for name in config.kept_columns}
        result = StoredResult(labels["id"], load_output(labels, tensors), text_checksum, config, kept)
        is_intact = labels_as_text(result.labels()) == labels_as_text(labels)
    except (AttributeError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise ValueError("The result does not match its checksum.")
    return result


def load_output(labels: Labels, tensors: Tensors) -> ModelOutput:
    """`labels` may hold values or, as in a safetensors file, their text."""
    if not tensors.keys() <= TENSOR_NAMES:
        raise ValueError("The result has a tensor that no job writes.")
    return ModelOutput(labels["truncated"] in (True, "true"), int(labels["unknown_tokens"]), tensors)


def labels_as_text(labels: Mapping[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in labels.items() if value is not None}
