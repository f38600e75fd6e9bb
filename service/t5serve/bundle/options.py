"""The options of an export: which checkpoint, in what precision, and where the bundle goes."""

from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field

from t5serve.bundle.manifest import Precision
from t5serve.errors import SetupError

DEFAULT_MODEL = "google-t5/t5-small"


class ExportOptions(BaseModel):
    """A checkpoint, and the options that change the bundle made from it."""

    model: str = DEFAULT_MODEL
    precision: Precision = Field("fp32", description="fp32, bf16 or fp16; or int8, for a CPU.")
    decoder: bool = Field(False, description="Export the decoder too, for POST /decode.")
    revision: str | None = Field(None, description="A branch, tag or commit on the Hugging Face Hub.")
    subfolder: str | None = Field(None, description="The subfolder of MODEL that holds the encoder.")
    filename: str | None = Field(
        None, description="The weights to take from MODEL: a .safetensors, .gguf or .pth file, or a variant."
    )
    tokenizer: str | None = Field(
        None, description="Where the tokenizer is: a subfolder of MODEL, else a folder or a Hugging Face id."
    )
    adapter: str | None = Field(
        None, description="A LoRA to merge: one safetensors file, or PEFT's folder or Hugging Face id."
    )
    adapter_strength: float = Field(1.0, allow_inf_nan=False, description="A factor on the LoRA's changes.")

    @property
    def name(self) -> str:
        return public_name(self.model)


class ExportJob(BaseModel):
    """The argument of the exporter's process."""

    options: ExportOptions
    output: Path
    replace: bool  # for --output. A bundle in the cache is never replaced, and is for this machine to serve.

    # The exit statuses of an export that has said why it failed.
    REFUSED: ClassVar[int] = 65
    UNAVAILABLE: ClassVar[int] = 69


class ExportUnavailable(SetupError):
    """An export that failed for want of torch, the network or disk space, and not through the checkpoint."""


def public_name(location: str) -> str:
    """A model's or adapter's name in replies. It leaves out a local path, which clients need not know."""
    path = Path(location)
    if path.is_dir():
        return path.resolve().name
    if path.is_file():
        return path.name
    return location
