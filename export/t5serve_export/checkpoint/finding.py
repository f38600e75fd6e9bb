"""From MODEL and its options to an opened checkpoint. Only the files that the export needs are downloaded."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from t5serve.bundle.manifest import Architecture, Classifier, Decoding
from t5serve.bundle.source import Source
from t5serve.errors import SetupError
from t5serve_export.checkpoint import adapter as peft
from t5serve_export.checkpoint import weight_files
from t5serve_export.checkpoint.cross_encoder import read_classifier
from t5serve_export.checkpoint.decoding import read_decoding
from t5serve_export.checkpoint.families import find_family, with_model_type
from t5serve_export.checkpoint.families.family import Family
from t5serve_export.checkpoint.repository import Repository, invalid
from t5serve_export.checkpoint.sentence_modules import SentenceFiles, read_sentence_modules
from t5serve_export.checkpoint.tokenizer_files import fetch_tokenizer, has_tokenizer, missing_tokenizer

if TYPE_CHECKING:
    from t5serve_export.checkpoint.tensor_files import LazyTensor


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # config.json, or what stands in for it
    family: Family
    architecture: Architecture
    decoding: Decoding | None  # only if the decoder is to be exported
    weight_files: list[Path]
    tensors: dict[str, "LazyTensor"]  # by transformers' names, dequantized, with any adapter merged
    tokenizer: Path | bytes  # its folder, or the SentencePiece model that a single file holds
    sentence: SentenceFiles | None = None
    classifier: Classifier | None = None
    adapter: str | None = None
    revision: str | None = None


def fetch_checkpoint(source: Source) -> Checkpoint:
    repository, subfolder, filename = _locate(source)
    if filename is not None and _stands_alone(repository, subfolder / filename, source):
        return _fetch_single_file(source, repository, subfolder / filename)
    return _fetch_saved_model(source, repository, subfolder, filename)


def _locate(source: Source) -> tuple[Repository, Path, str | None]:
    """The repository, the subfolder in it, and the name of the weights if the user gave one."""
    model = Path(source.model)
    if source.revision is not None and model.exists():
        kind = "folder" if model.is_dir() else "file"
        raise SetupError(f"--revision is for models on the Hub, and {model} is a {kind}.")
    if model.is_file():
        if source.subfolder is not None or source.filename is not None:
            raise SetupError(f"{model} is a file, so leave out --subfolder and --filename.")
        return Repository(str(model.parent)), Path(), model.name

    repository = Repository(source.model, source.revision)
    subfolder = Path(source.subfolder or "")
    if source.filename is None:
        return repository, subfolder, None
    path = subfolder / source.filename
    if not repository.has(path):
        raise repository.lacks(f"{path}. {weight_files.suggest_filename(repository, path.parent)}".strip())
    return repository, path.parent, path.name


def _stands_alone(repository: Repository, path: Path, source: Source) -> bool:
    """Whether a file is a whole model. Otherwise it is the weights for the config.json beside it."""
    has_config = repository.has(path.with_name("config.json"))
    if has_config and weight_files.SAVED_NAME.fullmatch(path.name):
        return False
    if path.suffix not in weight_files.SINGLE_FILE_SUFFIXES:
        raise SetupError(f"{path.name} is not a .safetensors or .gguf file, nor weights beside their config.json.")
    return path.suffix == ".gguf" or not has_config or source.filename is None


def _fetch_single_file(source: Source, repository: Repository, path: Path) -> Checkpoint:
    adapters = _fetch_named_adapter(source)
    tokenizer: Path | bytes | None = None
    if source.tokenizer is not None:
        tokenizer = fetch_tokenizer(repository, path.parent, source.tokenizer)
    local_path = repository.fetch(path)

    # These import torch, which a mistake in the options need not wait for.
    from t5serve_export.checkpoint.opening import open_single_file, prepare_tensors
    from t5serve_export.checkpoint.single_file import infer_config

    file = open_single_file(local_path)
    config = infer_config(file, decoder=source.decoder)
    family = find_family(config)
    tokenizer = tokenizer or file.sentencepiece_model
    if tokenizer is None and has_tokenizer(repository, path.parent):
        tokenizer = fetch_tokenizer(repository, path.parent, None)
    if tokenizer is None:
        raise missing_tokenizer(path.name)
    architecture, decoding = _read_stacks(source, family, path, config, {})
    return Checkpoint(
        config=config,
        family=family,
        architecture=architecture,
        decoding=decoding,
        weight_files=[local_path],
        tensors=prepare_tensors(file.tensors, family, adapters),
        tokenizer=tokenizer,
        adapter=_adapter_name(adapters),
        revision=repository.commit,
    )


def _fetch_saved_model(source: Source, repository: Repository, root: Path, filename: str | None) -> Checkpoint:
    """What `save_pretrained` writes, in transformers, sentence-transformers, diffusers or PEFT."""
    sentence = read_sentence_modules(repository, root)
    subfolder = sentence.transformer if sentence else root

    # An adapter with no weights beside it takes them, and the config, from its base model.
    base, base_subfolder = repository, subfolder
    adapters = _fetch_named_adapter(source)
    if repository.has(subfolder / peft.CONFIG):
        own_adapter = peft.fetch_adapter(repository, subfolder)
        if own_adapter not in adapters:
            adapters.insert(0, own_adapter)
        if filename is None and not weight_files.saved_weights(repository, subfolder):
            base, base_subfolder = peft.open_base_model(own_adapter), Path()

    # All that can be refused is read before any weights are downloaded.
    config = _read_config(base, base_subfolder)
    family = find_family(config)
    generation_config = {}
    if source.decoder:
        generation_config = base.read(base_subfolder / "generation_config.json", dict[str, Any], optional=True)
    architecture, decoding = _read_stacks(source, family, base_subfolder / "config.json", config, generation_config)
    if source.tokenizer is not None or has_tokenizer(repository, subfolder):
        tokenizer = fetch_tokenizer(repository, subfolder, source.tokenizer)
    else:
        tokenizer = fetch_tokenizer(base, base_subfolder, None)

    filename = filename or config.get("transformers_weights") or weight_files.choose_weights(base, base_subfolder)
    is_needed = partial(family.needs, decoder=source.decoder)
    files = weight_files.fetch_weights(base, base_subfolder / filename, is_needed)

    # These import torch, which a mistake in the options need not wait for.
    from t5serve_export.checkpoint.opening import prepare_tensors
    from t5serve_export.checkpoint.tensor_files import open_tensors

    tensors = prepare_tensors(open_tensors(files), family, adapters)
    classifier = None
    if sentence is None:
        classifier = read_classifier(repository, root, config, tensors, tokenizer)
    return Checkpoint(
        config=config,
        family=family,
        architecture=architecture,
        decoding=decoding,
        weight_files=files,
        tensors=tensors,
        tokenizer=tokenizer,
        sentence=sentence,
        classifier=classifier,
        adapter=_adapter_name(adapters),
        revision=repository.commit,
    )


def _read_config(repository: Repository, subfolder: Path) -> dict[str, Any]:
    path = subfolder / "config.json"
    if not repository.has(path):
        remedy = weight_files.suggest_filename(repository, subfolder)
        remedy = remedy or "If the encoder is in a subfolder, name it with --subfolder."
        raise repository.lacks(f"{path}, so it is neither a checkpoint nor a bundle. {remedy}")
    return with_model_type(repository.read(path, dict[str, Any]))


def _read_stacks(
    source: Source, family: Family, config_path: Path, config: dict[str, Any], generation_config: dict[str, Any]
) -> tuple[Architecture, Decoding | None]:
    try:
        architecture = family.encoder.read(config)
        if source.decoder:
            return architecture, read_decoding(family, config, generation_config)
        return architecture, None
    except ValidationError as error:
        raise invalid(config_path, error) from None


def _fetch_named_adapter(source: Source) -> list[peft.Adapter]:
    if source.adapter is None:
        return []
    if Path(source.adapter).is_file():
        raise SetupError(f"{source.adapter} is a file. Give --adapter the folder that holds {peft.CONFIG}.")
    return [peft.fetch_adapter(Repository(source.adapter), Path())]


def _adapter_name(adapters: list[peft.Adapter]) -> str | None:
    return adapters[-1].name if adapters else None
