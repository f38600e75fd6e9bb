"""transformers has these tokenizers only in Python. They are rebuilt here for the library that the server uses."""

from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


def rebuild_byt5(reference: Any) -> Tokenizer:
    """A token is one byte of UTF-8: a BPE with no merges, which spells what is not ASCII as <0xC3><0xA9>."""
    vocabulary = {token.content: id_ for id_, token in reference.added_tokens_decoder.items()}
    vocabulary |= {chr(byte) if byte < 128 else f"<0x{byte:X}>": byte + reference.offset for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return _with_special_tokens(tokenizer, reference, vocabulary)


def rebuild_marian(reference: Any, vocab_size: int, *, target: bool) -> Tokenizer:
    """Marian splits a text with one language's SentencePiece model, and numbers the pieces by a vocabulary of both."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(  # type: ignore[attr-defined]
        (reference.spm_target if target else reference.spm_source).serialized_model_proto()
    )
    ids = reference.target_encoder if target and reference.separate_vocabs else reference.encoder
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)}
    names = {id_: piece for piece, id_ in ids.items()}
    # The other language's pieces score so low that they never beat one of this language's. Pieces that the
    # vocabulary lacks are numbered past its end, which the server reads as <unk>.
    pieces = [names.get(id_, f"<unused_{id_}>") for id_ in range(vocab_size)] + [p for p in scores if p not in ids]
    scored = [(piece, scores.get(piece, -1e4 * len(piece))) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, ids[reference.unk_token], byte_fallback=False))
    if rules := proto.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(rules)
    words = pre_tokenizers.Split(" ", "removed")  # to SentencePiece, no other character is white space
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens([AddedToken(code, normalized=False) for code in reference.supported_language_codes])
    return _with_special_tokens(tokenizer, reference, ids)


def _with_special_tokens(tokenizer: Tokenizer, reference: Any, ids: dict[str, int]) -> Tokenizer:
    tokenizer.add_special_tokens(list(reference.added_tokens_decoder.values()))
    end = reference.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, ids[end])])
    return tokenizer
