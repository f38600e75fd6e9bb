"""Find the folder that holds a checkpoint's tokenizer."""

from pathlib import Path

from t5serve.errors import SetupError
from t5serve_export.checkpoint.repository import Repository

TOKENIZER_TENSOR = "spiece_model"  # ComfyUI stores a SentencePiece model among the weights, as bytes

VOCABULARIES = ["tokenizer.json", "spiece.model", "vocab.json", "vocab.txt"]
# Pile-T5's, as ComfyUI keeps it. Llama's has this name too and would fit a T5's table, so --tokenizer must lead to it.
BARE_VOCABULARY = "tokenizer.model"
SETTINGS = ["config.json", "tokenizer_config.json"]
OTHER_FILES = [
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "source.spm",
    "target.spm",
    "target_vocab.json",
]


def fetch_tokenizer(repository: Repository, subfolder: Path, named: str | None) -> Path:
    """The local folder of the tokenizer that --tokenizer names, or else of the one for this subfolder."""
    if named is None:
        subfolder = _tokenizer_subfolder(repository, subfolder)
    elif Path(named).is_file():
        raise SetupError(f"{named} is a file. Give --tokenizer the folder that holds it.")
    elif repository.has(Path(named)):
        subfolder = Path(named)
    else:
        repository, subfolder = Repository(named), Path()
    if _has_vocabulary(repository, subfolder):
        vocabularies = VOCABULARIES
    elif named is not None and repository.has(subfolder / BARE_VOCABULARY):
        vocabularies = [BARE_VOCABULARY]
    elif repository.offline:
        raise repository.not_found("tokenizer.")
    else:
        raise tokenizer_not_found(Path(repository.name) / subfolder)

    files = []
    for name in vocabularies + SETTINGS + OTHER_FILES:
        if repository.has(subfolder / name):
            files.append(repository.fetch(subfolder / name))
    return files[0].parent


def has_tokenizer(repository: Repository, subfolder: Path) -> bool:
    return _has_vocabulary(repository, _tokenizer_subfolder(repository, subfolder))


def may_hold_tokenizer(repository: Repository, path: Path) -> bool:
    """Whether a file of weights may hold its tokenizer, judged without downloading it."""
    if path.suffix != ".safetensors":
        return path.suffix == ".gguf"
    names = repository.tensor_names(path)
    return names is None or any(name.endswith(TOKENIZER_TENSOR) for name in names)


def tokenizer_not_found(location: Path | str) -> SetupError:
    return SetupError(
        f"{location} holds no tokenizer that t5serve can read. Name the model's own with --tokenizer: "
        f"a Hugging Face id, or a folder with one of {', '.join([*VOCABULARIES, BARE_VOCABULARY])}."
    )


def _tokenizer_subfolder(repository: Repository, subfolder: Path) -> Path:
    """The tokenizer's subfolder. diffusers keeps the one for `text_encoder_2` in `tokenizer_2`."""
    paired = Path(subfolder.as_posix().replace("text_encoder", "tokenizer"))
    return paired if repository.has(paired) else subfolder


def _has_vocabulary(repository: Repository, subfolder: Path) -> bool:
    """Whether a folder has a vocabulary. Without one, transformers builds a tokenizer that gives only <unk>."""
    if any(repository.has(subfolder / name) for name in VOCABULARIES):
        return True
    for name in SETTINGS:
        if repository.has(subfolder / name) and b'"ByT5Tokenizer"' in repository.fetch(subfolder / name).read_bytes():
            return True  # its tokens are bytes
    return False
