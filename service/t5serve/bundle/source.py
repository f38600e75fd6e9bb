"""What to export, and where to: the message from the command line to the exporter's process."""

from pathlib import Path

from pydantic import BaseModel, Field

from t5serve.bundle.manifest import Precision

DEFAULT_MODEL = "google-t5/t5-small"


class Source(BaseModel):
    """A checkpoint, and the options that change the bundle made from it."""

    model: str = DEFAULT_MODEL
    precision: Precision = Field("fp32", description="fp32; int8 for a CPU; fp16 or bf16 for CUDA.")
    decoder: bool = Field(False, description="Export the decoder too, for POST /decode.")
    revision: str | None = Field(None, description="A branch, tag or commit on the Hugging Face Hub.")
    subfolder: str | None = Field(None, description="The subfolder of MODEL that holds the encoder.")
    tokenizer: str | None = Field(
        None, description="Where the tokenizer is: a subfolder of MODEL, else a folder or a Hugging Face id."
    )

    @property
    def name(self) -> str:
        """The model's name in replies. For a folder it leaves out the path, which clients need not know."""
        return Path(self.model).resolve().name if Path(self.model).is_dir() else self.model


class ExportJob(BaseModel):
    source: Source
    output: Path
    replace: bool  # whether to export even if the output already holds a bundle
