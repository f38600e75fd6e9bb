"""Read a GGUF file's metadata, and the tokenizer in it.

comfyui/pack.py copies this file into the node, so it imports only gguf and sentencepiece, and runs on Python 3.10.
"""

from typing import Any

import gguf
from sentencepiece import sentencepiece_model_pb2


def field(reader: gguf.GGUFReader, key: str, default: Any = None) -> Any:
    entry = reader.get_field(key)
    if entry is None:
        return default
    return entry.contents()


def sentencepiece_model(reader: gguf.GGUFReader) -> bytes | None:
    """Rebuild the SentencePiece model that llama.cpp's converter copies into the metadata."""
    pieces = field(reader, "tokenizer.ggml.tokens")
    scores = field(reader, "tokenizer.ggml.scores")
    kinds = field(reader, "tokenizer.ggml.token_type")  # numbered as in SentencePiece
    if field(reader, "tokenizer.ggml.model") != "t5" or not (pieces and scores and kinds):
        return None

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    for piece, score, kind in zip(pieces, scores, kinds, strict=False):
        model.pieces.add(piece=piece, score=score, type=kind)
    while model.pieces and model.pieces[-1].type == gguf.TokenType.UNUSED:  # they only fill the embedding table
        model.pieces.pop()
    model.trainer_spec.pad_id = field(reader, "tokenizer.ggml.padding_token_id", 0)
    model.trainer_spec.eos_id = field(reader, "tokenizer.ggml.eos_token_id", 1)
    model.trainer_spec.byte_fallback = gguf.TokenType.BYTE in kinds
    model.normalizer_spec.precompiled_charsmap = bytes(field(reader, "tokenizer.ggml.precompiled_charsmap", []))
    model.normalizer_spec.add_dummy_prefix = field(reader, "tokenizer.ggml.add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = field(reader, "tokenizer.ggml.remove_extra_whitespaces", True)
    return bytes(model.SerializeToString())
