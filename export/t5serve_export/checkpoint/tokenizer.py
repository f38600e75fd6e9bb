"""Save the tokenizer that transformers builds, which can differ from the checkpoint's own tokenizer.json."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, MarianTokenizer

from t5serve.bundle.manifest import Tokenization
from t5serve.errors import SetupError
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.checkpoint.repository import first_line
from t5serve_export.checkpoint.slow_tokenizers import rebuild_byt5, rebuild_marian

# Where a checkpoint asks for it, transformers takes these spaces out of decoded text.
STRAY_SPACES = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"]


def load_reference_tokenizer(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.tokenizer_folder
    try:
        reference = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise SetupError(f"transformers cannot build a tokenizer from {folder}: {first_line(error)}") from None
    if (num_tokens := max(reference.get_vocab().values()) + 1) > checkpoint.architecture.vocab_size:
        raise SetupError(
            f"The tokenizer has {num_tokens} tokens, but the model has embeddings for "
            f"{checkpoint.architecture.vocab_size}. Name the model's own tokenizer with --tokenizer."
        )
    if checkpoint.sentence and checkpoint.sentence.lowercase and reference.is_fast:
        backend = reference.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    return reference


def describe_tokenizer(reference: Any) -> Tokenization:
    return Tokenization(
        pad_id=reference.pad_token_id or 0,
        unknown_id=reference.unk_token_id,
        truncation_side=reference.truncation_side,
        single_end=isinstance(reference, ByT5Tokenizer),
    )


def save_tokenizer(reference: Any, vocab_size: int, path: Path, *, target: bool = False) -> None:
    """`target` asks for the decoder's tokenizer, which only in Marian is another."""
    if isinstance(reference, ByT5Tokenizer):
        tokenizer = rebuild_byt5(reference)
    elif isinstance(reference, MarianTokenizer):
        tokenizer = rebuild_marian(reference, vocab_size, target=target)
    elif hasattr(reference, "backend_tokenizer"):
        tokenizer = Tokenizer.from_str(reference.backend_tokenizer.to_str())
    else:
        raise SetupError(f"The tokenizer {type(reference).__name__} is not supported.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _keep_offsets_aligned(tokenizer)
    if target and tokenizer.decoder and reference.clean_up_tokenization_spaces:
        tidy = [decoders.Replace(stray, stray.strip()) for stray in STRAY_SPACES]
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Fuse(), *tidy])
    tokenizer.save(str(path), pretty=False)


def _keep_offsets_aligned(tokenizer: Tokenizer) -> None:
    """SentencePiece's normalizer deletes control characters, and shifts all offsets if a text begins with one.

    Deleting those first, with a normalizer that keeps count, changes no id.
    """
    normalizer = tokenizer.normalizer
    if "Precompiled" not in repr(normalizer):  # alone, or in a sequence
        return
    codes = [
        code for code in range(0xA0) if normalizer.normalize_str(f"a{chr(code)}a") == normalizer.normalize_str("aa")
    ]
    if deleted := "".join(rf"\x{{{code:x}}}" for code in codes):
        strip = normalizers.Replace(Regex(rf"\A[{deleted}]+"), "")
        tokenizer.normalizer = normalizers.Sequence([strip, normalizer])
