"""Build a tokenizer from a SentencePiece model alone, with that model's own ids and rules."""

import re
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from t5serve.errors import SetupError

SPACE = "▁"
NUM_SENTINELS = 100
SENTINEL = re.compile(r"<extra_id_\d+>")


def parse_sentencepiece(serialized: bytes) -> Any:
    try:
        return sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    except DecodeError:
        raise SetupError("The SentencePiece model is damaged. Name a tokenizer with --tokenizer.") from None


def from_sentencepiece(model: Any, vocab_size: int) -> Any:
    """A transformers tokenizer that gives SentencePiece's ids, and then the end token."""
    trainer = model.trainer_spec
    unknown_ids = [id_ for id_, piece in enumerate(model.pieces) if piece.type == piece.UNKNOWN]
    has_end = 0 <= trainer.eos_id < len(model.pieces)
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or not unknown_ids or not has_end:
        raise SetupError(
            "The SentencePiece model is not a Unigram or BPE model with an unknown and an end token, as T5's are. "
            "Name a tokenizer with --tokenizer."
        )

    scored = []
    special_tokens = []
    for piece in model.pieces:
        # SentencePiece always prefers a piece that the user defined. Other scores are negative.
        scored.append((piece.piece, 0.0 if piece.type == piece.USER_DEFINED else piece.score))
        if piece.type in (piece.CONTROL, piece.UNKNOWN) or SENTINEL.fullmatch(piece.piece):
            special_tokens.append(piece.piece)
    # T5's sentinels are not in its SentencePiece model. They follow it, in reverse order.
    has_sentinels = any(SENTINEL.search(piece) for piece, _ in scored)
    if not has_sentinels and len(scored) + NUM_SENTINELS <= vocab_size:
        special_tokens += [f"<extra_id_{index}>" for index in reversed(range(NUM_SENTINELS))]

    if trainer.model_type == trainer.BPE:
        tokenizer = Tokenizer(_bpe(scored, unknown_ids[0], trainer.byte_fallback))
    else:
        tokenizer = Tokenizer(models.Unigram(scored, unknown_ids[0], trainer.byte_fallback))
    tokenizer.normalizer = _normalizer(model.normalizer_spec)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="never", split=False)
    prepend_scheme = "always" if model.normalizer_spec.add_dummy_prefix else "never"
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(SPACE, prepend_scheme), decoders.ByteFallback()])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special_tokens])
    end = model.pieces[trainer.eos_id].piece
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, trainer.eos_id)])
    pad_id = trainer.pad_id if trainer.pad_id >= 0 else max(trainer.bos_id, 0)  # Pile-T5 has no pad, and uses <s>
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        eos_token=end,
        unk_token=tokenizer.id_to_token(unknown_ids[0]),
        pad_token=tokenizer.id_to_token(pad_id),
    )


def _bpe(scored: list[tuple[str, float]], unknown_id: int, byte_fallback: bool) -> models.BPE:
    """Build a BPE model. SentencePiece lists no merges: it joins the pair that makes the highest-scoring piece."""
    ids = {piece: id_ for id_, (piece, _) in enumerate(scored)}
    merges = generate_merges(ids, dict(scored))
    return models.BPE(ids, merges, unk_token=scored[unknown_id][0], fuse_unk=True, byte_fallback=byte_fallback)


def _normalizer(rules: Any) -> Any:
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence(steps)
