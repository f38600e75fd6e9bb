"""Save the tokenizer that transformers builds, which can differ from the checkpoint's own tokenizer.json."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers
from transformers import AutoTokenizer

from t5serve.errors import SetupError
from t5serve.runtime.manifest import Tokenization


def load_reference_tokenizer(folder: Path) -> Any:
    try:
        reference = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot build a tokenizer from {folder}: {cause}") from None
    if not hasattr(reference, "backend_tokenizer"):
        raise SetupError(f"The tokenizer {type(reference).__name__} is not supported.")
    return reference


def save_tokenizer(reference: Any, vocab_size: int, path: Path) -> Tokenization:
    tokenizer = Tokenizer.from_str(reference.backend_tokenizer.to_str())
    if (num_tokens := max(tokenizer.get_vocab().values()) + 1) > vocab_size:
        raise SetupError(
            f"The tokenizer has {num_tokens} tokens, but the model has embeddings for {vocab_size}. "
            "Name the model's own tokenizer with --tokenizer."
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _keep_offsets_aligned(tokenizer)
    tokenizer.save(str(path), pretty=False)
    return Tokenization(
        pad_id=reference.pad_token_id or 0,
        unknown_id=reference.unk_token_id,
        truncation_side=reference.truncation_side,
    )


def _keep_offsets_aligned(tokenizer: Tokenizer) -> None:
    """SentencePiece's normalizer deletes control characters, and shifts all offsets if a text begins with one.

    Deleting those first, with a normalizer that keeps count, changes no id.
    """
    normalizer = tokenizer.normalizer
    if not isinstance(normalizer, normalizers.Precompiled):
        return
    deleted = "".join(rf"\x{{{code:x}}}" for code in range(0xA0) if not normalizer.normalize_str(chr(code)))
    if deleted:
        strip = normalizers.Replace(Regex(rf"\A[{deleted}]+"), "")
        tokenizer.normalizer = normalizers.Sequence([strip, normalizer])
