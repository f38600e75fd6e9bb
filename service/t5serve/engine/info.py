"""What an engine says about its model, its device and its limits."""

import hashlib
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from t5serve.bundle.manifest import Positions, Precision, Reranker
from t5serve.engine.limits import TextLimits
from t5serve.engine.loaded import LoadedBundle


class Described(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DecoderInfo(Described):
    num_layers: int = Field(description="The decoder's layers.")
    num_heads: int = Field(description="The heads in each of its attentions.")


class VerificationInfo(Described):
    method: str = Field(description="What ran the bundle, and what it was compared with.")
    lengths: list[int] = Field(description="The tokens in each text that was compared.")
    max_encoding_error: float = Field(description="The largest absolute error in an encoding.")
    max_attention_error: float = Field(description="The largest absolute error in an attention weight.")
    mean_token_cosine: float = Field(description="The cosine between a token's two encodings, on average.")
    max_logprob_error: float | None = Field(description="The decoder's largest error; null without one.")


class Info(Described):
    model: str = Field(description="The model's name.", examples=["google-t5/t5-small"])
    revision: str | None = Field(description="The commit on the Hub; null for a folder.")
    adapter: str | None = Field(description="The LoRA that was merged into the weights, if any.")
    adapter_strength: float = Field(description="The factor on that LoRA.")
    fingerprint: str = Field(description="Differs whenever the replies may. Also in every reply's `X-Model-Id`.")
    bundle_fingerprint: str = Field(description="Of the weights and the tokenizer alone, whatever the settings.")
    migrated_from: list[str] = Field(description="The fingerprints that this bundle had in older formats.")
    architecture: str = Field(description="The model's family.", examples=["t5"])
    d_model: int = Field(description="The length of a token's encoding.")
    num_layers: int = Field(description="The encoder's layers.")
    num_heads: int = Field(description="The heads in each layer.")
    d_kv: int = Field(description="The length of one head's query, key and value.")
    d_ff: int = Field(description="The width of the feed-forward block's activations.")
    vocab_size: int = Field(description="The rows of the embedding table.")
    attention_scale: float = Field(description="A score is this times q·k, plus any bias. 1 in T5.")
    positions: Positions = Field(description="`relative`, or the kind of absolute positions in the embeddings.")
    relative_bias: bool = Field(description="Whether /bias and `output_position_bias` work.")
    bias_stacks: list[str] = Field(description="The values of `stack` that /bias answers.", examples=[["encoder"]])
    decoder: DecoderInfo | None = Field(description="Null if /decode is not served.")
    generation_not_applied: dict[str, Any] | None = Field(
        description="The checkpoint's settings that /decode ignores. Null with no decoder, or in a migrated bundle.",
        examples=[{"num_beams": 4}],
    )
    reranker: Reranker | None = Field(description="How /rerank scores; null if it is not served.")
    pooling: str = Field(
        description='How `"pooling": "model"` pools. Several modes are joined by +.', examples=["mean"]
    )
    embedding_size: int = Field(description='The length of a vector from `"pooling": "model"`.')
    prompts: dict[str, str] = Field(description="The checkpoint's, by `prompt_name`.")
    default_prompt: str = Field(description="Put before a text unless the request says otherwise.")
    default_max_length: int = Field(description="The default of a request's `max_length`.")
    max_pair_length: int | None = Field(description="The tokens of a query and a document in /rerank, if it is served.")
    truncation_side: Literal["left", "right"] = Field(description="The end at which a text is truncated.")
    precision: Precision = Field(description="How the weights are stored.")
    provider: str = Field(description="The one really in use.", examples=["CPUExecutionProvider"])
    kernels: str = Field(description="The native kernels' instruction set, or `stock`.", examples=["avx2"])
    max_batch_tokens: int = Field(description="The tokens in one batch, unless one text has more.")
    limits: dict[str, int] = Field(description="The server's limits.", examples=[{"max_length": 2048}])
    truncate: bool = Field(description="The default of a request's `truncate`.")
    verification: VerificationInfo | None = Field(description="The error that the export measured.")
    version: str = Field(description="Of t5serve.")


def describe(model: LoadedBundle, *, can_rerank: bool) -> Info:
    manifest = model.manifest
    limits = model.limits
    arch = model.arch
    pooler = model.poolers["model"]
    decoder = None
    if manifest.decoding is not None:
        decoder = DecoderInfo(**manifest.decoding.architecture.model_dump(include=set(DecoderInfo.model_fields)))
    verification = None
    if manifest.verification is not None:
        verification = VerificationInfo(**manifest.verification.model_dump(include=set(VerificationInfo.model_fields)))
    return Info(
        **manifest.model_dump(
            include={"model", "revision", "adapter", "adapter_strength", "precision", "migrated_from"}
        ),
        **arch.model_dump(include={"d_model", "num_layers", "num_heads", "d_kv", "d_ff", "vocab_size"}),
        **arch.model_dump(include={"attention_scale", "positions"}),
        fingerprint=_fingerprint(model),
        bundle_fingerprint=model.fingerprint,
        architecture=arch.family,
        relative_bias=arch.num_bias_tables > 0,
        bias_stacks=list(model.bias_tables),
        decoder=decoder,
        generation_not_applied=manifest.decoding.not_applied if manifest.decoding else None,
        reranker=manifest.reranker if can_rerank else None,
        pooling="+".join(pooler.sentence.pooling),
        embedding_size=pooler.width,
        prompts=pooler.sentence.prompts,
        default_prompt=pooler.sentence.default_prompt,
        default_max_length=model.reader.default_max_length,
        max_pair_length=model.reader.max_pair_length if can_rerank else None,
        truncation_side=manifest.tokenization.truncation_side,
        provider=model.session.provider,
        kernels=model.session.kernels,
        max_batch_tokens=model.session.tuning.max_batch_tokens,
        limits=limits.model_dump(exclude={"truncate"}) | {"max_length": model.reader.max_length},
        truncate=limits.truncate,
        verification=verification,
        version=version("t5serve"),
    )


def _fingerprint(model: LoadedBundle) -> str:
    """The fingerprint, in two parts: all that can change a result, and the limits that can only refuse one."""
    text_limits = model.limits.model_dump_json(include=set(TextLimits.model_fields))
    of_results = model.fingerprint + text_limits + model.mono_t5.model_dump_json(exclude_unset=True)
    of_limits = model.limits.model_dump_json()
    return f"{_digest(of_results)[:16]}-{_digest(of_limits)[:8]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
