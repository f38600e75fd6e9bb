"""The content of job.json: a job's input and model, its counts, and the checksums of the files that it wrote."""

from typing import Any, Literal

from pydantic import BaseModel


class Identity(BaseModel):
    input_checksum: str
    model: str
    fingerprint: str
    options: dict[str, Any]


class Checksums(BaseModel):
    """The SHA-256 of each version of a file that may be on disk. A version is listed before it is put in place."""

    output: list[str] = []  # empty for a folder, whose files each hold their own checksum
    rejects: list[str] = []


class JobState(BaseModel):
    format_version: Literal[1, 2, 3]
    identity: Identity
    written: int = 0
    truncated: int = 0
    rejected: int = 0
    checksums: Checksums = Checksums()
    format_1: "JobState | None" = None  # the job that this one goes on from, until its results have been rewritten
