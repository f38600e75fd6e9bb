"""What transformers gives for the texts with which an export is checked."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from t5serve.bundle.manifest import Architecture
from t5serve.runtime.arrays import Floats
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.graph.pad_basis import model_benefits
from t5serve_export.verify.reference_pooling import count_prompt_tokens, pool_by_mean, pool_by_modules
from t5serve_export.verify.samples import (
    DOCUMENTS,
    IMAGE_PROMPT,
    LONG_TEXT,
    PADDED_LENGTH,
    PROMPT,
    QUERY,
    SHORT_TEXTS,
    SOURCE,
    TARGET,
)
from t5serve_export.verify.streamed_model import load_streamed

# transformers keeps the attention weights of every layer, so a large model is checked on a shorter text.
MAX_ATTENTION_VALUES = 50_000_000
MAX_LENGTH = 800
MAX_SHORT_LENGTH = 48


@dataclass(frozen=True)
class Batch:
    """Texts that were truncated and padded to one length, and encoded together."""

    texts: list[str]
    max_length: int
    input_ids: list[list[int]]  # [texts][n]
    lengths: list[int]  # without the pads
    encodings: Floats  # [texts, n, d_model]
    attentions: Floats  # [texts, 2, heads, n, n]: the first layer's and the last's
    embeddings: Floats  # [texts, width]


@dataclass(frozen=True)
class DecoderReference:
    """The decoder's result for TARGET."""

    encoding: Floats  # of SOURCE
    target_ids: list[int]
    logprobs: Floats  # of each target token


@dataclass(frozen=True)
class Reference:
    prompt: str  # before every text
    short: Batch
    long: Batch
    padded: Floats | None  # IMAGE_PROMPT's encoding, with its pads attended to, for a model that takes a basis of those
    scored: DecoderReference | None
    logits: Floats | None  # a cross-encoder's, for QUERY and each of DOCUMENTS


def run_reference(checkpoint: Checkpoint) -> Reference:
    tokenizer = checkpoint.tokenizer
    model = load_streamed(checkpoint, checkpoint.family.encoder.reference)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    prompt = PROMPT if checkpoint.sentence else ""
    max_length = affordable_length(checkpoint.architecture)
    short = _encode(checkpoint, encoder, tokenizer, prompt, SHORT_TEXTS, min(max_length, MAX_SHORT_LENGTH))
    long = _encode(checkpoint, encoder, tokenizer, prompt, [LONG_TEXT], max_length)
    padded = _encode_padded(encoder, tokenizer) if model_benefits(checkpoint.architecture) else None
    scored = _score_target(checkpoint, tokenizer) if checkpoint.decoding else None
    logits = _score_pairs(checkpoint, tokenizer) if checkpoint.classifier else None
    return Reference(prompt, short, long, padded, scored, logits)


def affordable_length(arch: Architecture) -> int:
    affordable = math.isqrt(MAX_ATTENTION_VALUES // (arch.num_layers * arch.num_heads))
    return min(affordable, MAX_LENGTH, arch.max_length or MAX_LENGTH)


def _encode(
    checkpoint: Checkpoint, encoder: Any, tokenizer: Any, prompt: str, texts: list[str], max_length: int
) -> Batch:
    tokens = tokenizer(
        [prompt + text for text in texts],
        truncation=True,
        max_length=max_length,
        padding=True,
        padding_side="right",
        return_attention_mask=True,
        return_tensors="pt",
    )
    mask = tokens.attention_mask
    output = encoder(tokens.input_ids, attention_mask=mask, output_attentions=True)
    encodings = output.last_hidden_state
    if checkpoint.sentence:
        embeddings = pool_by_modules(checkpoint.sentence, encodings, mask, count_prompt_tokens(tokenizer, prompt))
    else:
        embeddings = pool_by_mean(encodings, mask)
    return Batch(
        texts=texts,
        max_length=max_length,
        input_ids=tokens.input_ids.tolist(),
        lengths=mask.sum(dim=1).tolist(),
        encodings=encodings.numpy(),
        attentions=torch.stack([output.attentions[0], output.attentions[-1]], dim=1).numpy(),
        embeddings=embeddings.numpy(),
    )


def _encode_padded(encoder: Any, tokenizer: Any) -> Floats:
    padding = {"padding": "max_length", "max_length": PADDED_LENGTH, "padding_side": "right"}
    ids = tokenizer(IMAGE_PROMPT, **padding, return_tensors="pt").input_ids
    encoding: Floats = encoder(ids).last_hidden_state[0].numpy()
    return encoding


def _score_target(checkpoint: Checkpoint, tokenizer: Any) -> DecoderReference:
    assert checkpoint.decoding and checkpoint.family.decoder
    model = load_streamed(checkpoint, checkpoint.family.decoder.reference)
    source = tokenizer(SOURCE, truncation=True, max_length=affordable_length(checkpoint.architecture)).input_ids
    target = tokenizer(text_target=TARGET, truncation=True, max_length=min(len(source), 40)).input_ids
    shifted = torch.tensor([[checkpoint.decoding.start_id, *target[:-1]]])
    output = model(torch.tensor([source]), decoder_input_ids=shifted, use_cache=False)
    logprobs = output.logits[0].log_softmax(dim=-1)[range(len(target)), target]
    return DecoderReference(output.encoder_last_hidden_state[0].numpy(), target, logprobs.numpy())


def _score_pairs(checkpoint: Checkpoint, tokenizer: Any) -> Floats:
    assert checkpoint.classifier
    model = load_streamed(checkpoint, "BertForSequenceClassification")
    pairs = [(QUERY, document) for document in DOCUMENTS]
    max_length = checkpoint.classifier.max_length
    tokens = tokenizer(
        pairs, truncation="only_second", max_length=max_length, padding=True, padding_side="right", return_tensors="pt"
    )
    logits: Floats = model(**tokens).logits[:, 0].numpy()
    return logits
