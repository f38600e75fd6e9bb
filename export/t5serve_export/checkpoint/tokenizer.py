"""Build a checkpoint's tokenizer, and save it for the server.

As a rule it is the one that transformers' AutoTokenizer builds. But transformers gives every T5Tokenizer the
rules of T5's own vocabulary, and a checkpoint that was trained with other rules keeps those.
"""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from transformers import AutoConfig, AutoTokenizer, ByT5Tokenizer, MarianTokenizer, T5Tokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from t5serve.bundle.manifest import Architecture, Tokenization
from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.repository import Repository
from t5serve_export.checkpoint.sentencepiece_tokenizer import SENTINEL, from_sentencepiece, parse_sentencepiece
from t5serve_export.checkpoint.slow_tokenizers import rebuild_byt5, rebuild_marian
from t5serve_export.checkpoint.tokenizer_files import BARE_VOCABULARY, VOCABULARIES

T5_UNKNOWN_ID = 2
# Tokenizers that disagree on these differ in more than their treatment of odd white space.
PLAIN_TEXTS = ["MKTAYIAKQR", "The Café opened in 1952, didn't it?", "ﬁve \U00013000"]
# Where a checkpoint asks for it, transformers takes these spaces out of decoded text.
STRAY_SPACES = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"]


def load_tokenizer(saved: Path | bytes, architecture: Architecture, *, lowercase: bool = False) -> Any:
    """transformers' tokenizer, from its folder or from the SentencePiece model that a single file holds."""
    vocab_size = architecture.vocab_size
    if isinstance(saved, bytes):
        hf_tokenizer = from_sentencepiece(parse_sentencepiece(saved), vocab_size)
    else:
        hf_tokenizer = load_tokenizer_folder(saved, architecture.family, vocab_size)

    num_tokens = max(hf_tokenizer.get_vocab().values()) + 1
    if num_tokens > vocab_size:
        raise SetupError(
            f"The tokenizer has {num_tokens} tokens, but the model has embeddings for {vocab_size}. "
            "Name the model's own tokenizer with --tokenizer."
        )
    if num_tokens < vocab_size // 2:
        progress.note(f"The tokenizer has only {num_tokens} tokens for {vocab_size} embeddings. Is it the model's own?")
    if lowercase and hf_tokenizer.is_fast:
        _lowercase_first(hf_tokenizer.backend_tokenizer)
    return hf_tokenizer


def load_tokenizer_folder(folder: Path, model_type: str, vocab_size: int) -> Any:
    """Load the tokenizer in a folder, and raise for any fault that does not depend on the model."""
    hf_tokenizer = _build(folder, model_type, vocab_size)
    if hf_tokenizer.split_special_tokens:
        raise SetupError("tokenizer_config.json sets split_special_tokens, which t5serve cannot apply.")
    if not (isinstance(hf_tokenizer, ByT5Tokenizer | MarianTokenizer) or hasattr(hf_tokenizer, "backend_tokenizer")):
        raise SetupError(f"The tokenizer {type(hf_tokenizer).__name__} is not supported.")
    _set_default_tokens(hf_tokenizer)
    return hf_tokenizer


def _set_default_tokens(hf_tokenizer: Any) -> None:
    """Give T5's pad and unknown tokens to a tokenizer whose config names none, as with a bare tokenizer.json."""
    for role, token in (("pad_token", "<pad>"), ("unk_token", "<unk>")):
        if getattr(hf_tokenizer, role) is None and token in hf_tokenizer.get_vocab():
            setattr(hf_tokenizer, role, token)
    if hf_tokenizer.pad_token is None:
        raise SetupError('The tokenizer has no <pad>. Name its pad token in tokenizer_config.json, as "pad_token".')


def _build(folder: Path, model_type: str, vocab_size: int) -> Any:
    files = Repository(str(folder))
    settings = files.read(Path("tokenizer_config.json"), dict[str, Any], optional=True)
    if settings.get("auto_map"):
        raise SetupError("tokenizer_config.json sets auto_map: it needs code of its own, which t5serve never runs.")
    config = files.read(Path("config.json"), dict[str, Any], optional=True)
    if config.get("model_type") in TOKENIZER_MAPPING_NAMES:  # else it is that of another model in a shared folder
        model_type = config["model_type"]

    has_json = (folder / "tokenizer.json").exists()
    if not has_json and (folder / "spiece.model").exists():
        model = parse_sentencepiece((folder / "spiece.model").read_bytes())
        follows_t5 = model.trainer_spec.unk_id == T5_UNKNOWN_ID and model.normalizer_spec.add_dummy_prefix
        if model_type == "umt5" or not follows_t5:  # transformers cannot load the one, and misreads the other
            return _from_sentencepiece_folder(model, vocab_size, files, settings)
    if (folder / BARE_VOCABULARY).exists() and not any((folder / name).exists() for name in VOCABULARIES):
        model = parse_sentencepiece((folder / BARE_VOCABULARY).read_bytes())
        return _from_sentencepiece_folder(model, vocab_size, files, settings)

    options = _special_tokens_as_objects(files, settings)
    try:
        model_config = AutoConfig.for_model(model_type, tokenizer_class=config.get("tokenizer_class"))
        built = AutoTokenizer.from_pretrained(folder, config=model_config, trust_remote_code=False, **options)
        if not (has_json and isinstance(built, T5Tokenizer)):
            return built
        special_tokens = {"eos_token": built.eos_token, "unk_token": built.unk_token, "pad_token": built.pad_token}
        as_saved = TokenizersBackend.from_pretrained(folder, **special_tokens | options)
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise SetupError(f"transformers cannot build a tokenizer from {folder}: {cause}") from None

    if _plain_ids(built) == _plain_ids(as_saved):
        return built
    progress.note("tokenizer.json is used as it was saved. transformers' T5Tokenizer would give other ids.")
    if as_saved.num_special_tokens_to_add() == 0:
        as_saved.backend_tokenizer.post_processor = built.backend_tokenizer.post_processor
    return as_saved


def _plain_ids(tokenizer: Any) -> list[list[int]]:
    return list(tokenizer(PLAIN_TEXTS, add_special_tokens=False).input_ids)


def _from_sentencepiece_folder(model: Any, vocab_size: int, files: Repository, settings: dict[str, Any]) -> Any:
    """Build a tokenizer from a SentencePiece model, and the added tokens and settings in its folder."""
    added = files.read(Path("added_tokens.json"), dict[str, int], optional=True)
    for id_, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = int(id_)
    # T5's sentinels follow the pieces only if no other token has their ids.
    taken_ids = [id_ for token, id_ in added.items() if id_ >= len(model.pieces) and not SENTINEL.fullmatch(token)]
    tokenizer = from_sentencepiece(model, min([vocab_size, *taken_ids]))
    for token in sorted(added, key=added.__getitem__):
        tokenizer.add_tokens(token)
        if tokenizer.convert_tokens_to_ids(token) != added[token]:
            raise SetupError(f"The added token {token} cannot get its id, {added[token]}. Supply a tokenizer.json.")
    for name in ("padding_side", "truncation_side", "split_special_tokens", "clean_up_tokenization_spaces"):
        if name in settings:
            setattr(tokenizer, name, settings[name])
    return tokenizer


def _special_tokens_as_objects(files: Repository, settings: dict[str, Any]) -> dict[str, Any]:
    """Convert special tokens that are saved as dicts, as in CodeT5. transformers does not always read those."""
    entries = settings | files.read(Path("special_tokens_map.json"), dict[str, Any], optional=True)
    options: dict[str, Any] = {}
    for name, value in entries.items():
        if name.endswith("_token") and isinstance(value, dict):
            options[name] = _special_token(value)
        elif name.endswith("_special_tokens") and isinstance(value, list) and dict in map(type, value):
            options[name] = [_special_token(token) for token in value]
    return options


def _special_token(saved: str | dict[str, Any]) -> str | AddedToken:
    if isinstance(saved, str):
        return saved
    flags = {name: saved[name] for name in ("single_word", "lstrip", "rstrip", "normalized") if name in saved}
    return AddedToken(saved["content"], special=True, **flags)


def _lowercase_first(backend: Tokenizer) -> None:
    steps: list[Any] = [normalizers.Lowercase()]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    backend.normalizer = normalizers.Sequence(steps)


def describe_tokenizer(hf_tokenizer: Any) -> Tokenization:
    return Tokenization(
        pad_id=hf_tokenizer.pad_token_id,
        unknown_id=hf_tokenizer.unk_token_id,
        truncation_side=hf_tokenizer.truncation_side,
        padding_side=hf_tokenizer.padding_side,
        single_end=isinstance(hf_tokenizer, ByT5Tokenizer),
    )


def save_tokenizer(hf_tokenizer: Any, vocab_size: int, path: Path, *, target: bool = False) -> None:
    """Write tokenizer.json for the server. `target` selects the decoder's, which differs only in Marian."""
    if isinstance(hf_tokenizer, ByT5Tokenizer):
        tokenizer = rebuild_byt5(hf_tokenizer)
    elif isinstance(hf_tokenizer, MarianTokenizer):
        tokenizer = rebuild_marian(hf_tokenizer, vocab_size, target=target)
    else:
        tokenizer = Tokenizer.from_str(hf_tokenizer.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _keep_offsets_aligned(tokenizer)
    if target and tokenizer.decoder and hf_tokenizer.clean_up_tokenization_spaces:
        tidy = [decoders.Replace(stray, stray.strip()) for stray in STRAY_SPACES]
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Fuse(), *tidy])
    path.write_text(tokenizer.to_str(), encoding="utf-8")  # `save` would not raise an OSError on a full disk


def _keep_offsets_aligned(tokenizer: Tokenizer) -> None:
    """Strip a text's leading control characters before SentencePiece's normalizer runs.

    It would delete them too, so no id changes, but it would shift all offsets.
    """
    normalizer = tokenizer.normalizer
    if "Precompiled" not in repr(normalizer):  # alone, or in a sequence
        return
    deleted = ""
    for code in range(0xA0):
        if normalizer.normalize_str(f"a{chr(code)}a") == normalizer.normalize_str("aa"):
            deleted += rf"\x{{{code:x}}}"
    if deleted:
        strip = normalizers.Replace(Regex(rf"\A[{deleted}]+"), "")
        tokenizer.normalizer = normalizers.Sequence([strip, normalizer])
