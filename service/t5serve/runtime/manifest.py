"""What a bundle says about itself. The exporter writes it and the server reads it: see docs/bundles.md.

Released bundles must keep opening, so a field that is added later needs a default.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

Precision = Literal["fp32", "int8", "fp16", "bf16"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Architecture(Frozen):
    """The sizes and the choice of blocks that make up an encoder."""

    family: str
    vocab_size: int
    d_model: int
    d_kv: int  # num_heads * d_kv need not equal d_model
    d_ff: int
    num_layers: int
    num_heads: int
    norm_epsilon: float
    activation: Activation
    gated: bool
    num_buckets: int
    max_distance: int
    bias_per_layer: bool  # False: all layers share one table


class Tokenization(Frozen):
    """What transformers knows about a tokenizer that `tokenizer.json` does not hold."""

    pad_id: int
    unknown_id: int | None
    truncation_side: Literal["left", "right"]


class Verification(Frozen):
    """How the export was checked, and the error that it measured."""

    method: str
    lengths: list[int]
    max_encoding_error: float
    max_attention_error: float
    mean_token_cosine: float


class Probe(Frozen):
    """Reference vectors from transformers, by which a server checks its own device."""

    input_ids: list[list[int]]
    means: list[list[float]]  # each text's mean encoding
    tolerance: float  # a distance, as a share of the vector's length


class Manifest(Frozen):
    format_version: int = FORMAT_VERSION
    model: str
    revision: str | None  # the commit on the Hub; None for a folder
    requested_revision: str | None = None
    subfolder: str | None = None
    tokenizer: str | None = None
    precision: Precision
    architecture: Architecture
    tokenization: Tokenization
    checksums: dict[str, str]  # SHA-256 by file name
    # These two are None only while the exporter is checking the bundle.
    verification: Verification | None = None
    probe: Probe | None = None
