"""Rebuild ByT5's and Marian's tokenizers for the `tokenizers` library. transformers has them only in Python."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from t5serve_export.checkpoint.sentencepiece_tokenizer import parse_sentencepiece


def rebuild_byt5(slow: Any) -> Tokenizer:
    """ByT5's tokenizer, as a BPE with no merges. A token is one byte of UTF-8, so é is <0xC3><0xA9>."""
    vocabulary = {token.content: id_ for id_, token in slow.added_tokens_decoder.items()}
    for byte in range(256):
        piece = chr(byte) if byte < 128 else f"<0x{byte:X}>"
        vocabulary[piece] = byte + slow.offset
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return _with_special_tokens(tokenizer, slow, vocabulary)


def rebuild_marian(slow: Any, vocab_size: int, *, target: bool) -> Tokenizer:
    """Marian's tokenizer. It splits with one language's SentencePiece model, and takes ids from vocab.json."""
    processor = slow.spm_target if target else slow.spm_source
    model = parse_sentencepiece(processor.serialized_model_proto())
    ids = slow.encoder
    if target and slow.separate_vocabs:
        ids = slow.target_encoder
    scores = {}
    for piece in model.pieces:
        if piece.type in (piece.NORMAL, piece.USER_DEFINED):
            scores[piece.piece] = piece.score

    piece_by_id = {id_: piece for piece, id_ in ids.items()}
    pieces = [piece_by_id.get(id_, f"<unused_{id_}>") for id_ in range(vocab_size)]
    # Pieces that the vocabulary lacks are numbered past its end, which the server reads as <unk>.
    pieces += [piece for piece in scores if piece not in ids]
    # The other language's pieces score so low that they never beat one of this language's.
    scored = [(piece, scores.get(piece, -1e4 * len(piece))) for piece in pieces]

    tokenizer = Tokenizer(models.Unigram(scored, ids[slow.unk_token], byte_fallback=False))
    if rules := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(rules)
    words = pre_tokenizers.Split(" ", "removed")  # to SentencePiece, no other character is white space
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens([AddedToken(code, normalized=False) for code in slow.supported_language_codes])
    return _with_special_tokens(tokenizer, slow, ids)


def _with_special_tokens(tokenizer: Tokenizer, slow: Any, ids: dict[str, int]) -> Tokenizer:
    tokenizer.add_special_tokens(list(slow.added_tokens_decoder.values()))
    end = slow.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, ids[end])])
    return tokenizer
