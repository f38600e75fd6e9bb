"""What a bundle says about itself. The exporter writes it and the server reads it: see docs/bundles.md.

Released bundles must keep opening, so a field that is added later needs a default. A default never changes,
since a fingerprint leaves out the fields that have theirs.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

FORMAT_VERSION = 4

Precision = Literal["fp32", "int8", "fp16", "bf16"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Positions = Literal["relative", "learned", "sinusoidal"]
PoolingMode = Literal["mean", "max", "first", "last", "mean_sqrt_length", "weighted_mean"]
Reranker = Literal["cross-encoder", "monoT5"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Architecture(Frozen):
    """The sizes and the choice of blocks that make up an encoder or a decoder. Choices default to T5's."""

    family: str
    vocab_size: int
    d_model: int
    d_kv: int  # num_heads * d_kv need not equal d_model
    d_ff: int
    num_layers: int
    num_heads: int
    norm: Literal["rms_before", "layer_after"] = "rms_before"  # pre-norm RMSNorm, or post-norm LayerNorm
    norm_epsilon: float
    activation: Activation
    gated: bool = False
    linear_bias: bool = False
    attention_scale: float = 1.0
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    output_scale: float = 1.0  # a decoder's, before its last projection

    positions: Positions = "relative"
    num_positions: int = 0  # rows in the table of absolute positions
    pad_position: int | None = None  # MPNet: tokens with this id get this position, and others count on from it
    num_segments: int = 0  # BERT: rows in the table that token_type_ids index
    num_buckets: int = 0  # 0: no relative bias
    max_distance: int = 0
    bias_per_layer: bool = False  # else all layers share one table

    @property
    def pre_norm(self) -> bool:
        return self.norm == "rms_before"

    @property
    def attention_width(self) -> int:
        return self.num_heads * self.d_kv

    @property
    def num_bias_tables(self) -> int:
        if not self.num_buckets:
            return 0
        return self.num_layers if self.bias_per_layer else 1

    @property
    def max_length(self) -> int | None:
        """The most tokens in a text. Only a table of absolute positions sets a limit."""
        if not self.num_positions:
            return None
        if self.pad_position is None:
            return self.num_positions
        return self.num_positions - self.pad_position - 1

    def num_layer_weights(self, num_projections: int) -> int:
        """The weights of all layers, if each has this many attention projections."""
        num_feed_forward_matrices = 3 if self.gated else 2
        width = num_projections * self.attention_width + num_feed_forward_matrices * self.d_ff
        return self.num_layers * self.d_model * width


class Decoding(Frozen):
    architecture: Architecture
    start_id: int
    end_ids: list[int]
    banned_ids: list[int]  # never predicted
    precision: Precision = "fp32"  # the bundle's own, unless the decoder failed its check in that
    not_applied: dict[str, JsonValue] | None = None  # the checkpoint's settings for generation; None before format 3


class Module(Frozen):
    kind: Literal["dense", "normalize"]
    activation: Literal["identity", "tanh", "relu", "sigmoid"] = "identity"


class SentenceModel(Frozen):
    """What a sentence-transformers checkpoint does around its encoder. The defaults are a plain mean."""

    pooling: list[PoolingMode] = ["mean"]  # the results are joined end to end
    pool_prompt: bool = True
    modules: list[Module] = []
    dimensions: int | None = None
    max_length: int | None = None
    prompts: dict[str, str] = {}
    default_prompt: str = ""


class Classifier(Frozen):
    """A cross-encoder's head: its logit is `output(tanh(pooler(first row)))`.

    Its tensors are `classifier.pooler.*` and `classifier.output.*` in modules.safetensors.
    """

    max_length: int | None = None


class Tokenization(Frozen):
    """What transformers knows about a tokenizer that `tokenizer.json` does not hold."""

    pad_id: int
    unknown_id: int | None
    truncation_side: Literal["left", "right"]
    padding_side: Literal["left", "right"] = "right"
    single_end: bool = False  # ByT5 adds no end token to a text that ends in one


class Verification(Frozen):
    """How the export was checked, and the error that it measured."""

    method: str
    lengths: list[int]
    max_encoding_error: float
    max_attention_error: float
    mean_token_cosine: float
    max_embedding_error: float | None = None  # of the pooled vectors; only format 1 did not measure it
    max_logprob_error: float | None = None  # the decoder's


class Probe(Frozen):
    """Reference vectors from transformers, by which a server checks its own device."""

    input_ids: list[list[int]]
    means: list[list[float]]  # each text's mean encoding
    tolerance: float  # a distance, as a share of the vector's length


class Manifest(Frozen):
    format_version: int
    model: str
    revision: str | None  # the commit on the Hub; None for a folder
    requested_revision: str | None = None
    subfolder: str | None = None
    tokenizer: str | None = None
    filename: str | None = None
    adapter: str | None = None
    adapter_strength: float = 1.0
    precision: Precision
    architecture: Architecture
    tokenization: Tokenization
    sentence: SentenceModel | None = None
    classifier: Classifier | None = None
    decoding: Decoding | None = None
    migrated_from: list[str] = []  # the fingerprints that this bundle had in older formats
    checksums: dict[str, str]  # SHA-256 by file name
    # These two are None only while the exporter is checking the bundle.
    verification: Verification | None = None
    probe: Probe | None = None

    @property
    def decoder(self) -> bool:
        return self.decoding is not None

    @property
    def has_rescaled_ffn(self) -> bool:
        """Whether format 1's int8 rescaled the feed-forward channels, which a migration cannot undo."""
        arch = self.architecture
        is_from_format_1 = self.verification is not None and self.verification.max_embedding_error is None
        could_be_rescaled = arch.pre_norm and (arch.gated or arch.activation == "relu")
        return self.precision == "int8" and is_from_format_1 and could_be_rescaled

    @property
    def reranker(self) -> Reranker | None:
        if self.classifier is not None:
            return "cross-encoder"
        if self.decoder and self.architecture.positions == "relative":
            return "monoT5"
        return None
