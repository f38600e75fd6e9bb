"""Turn MODEL and its options into a `Checkpoint`. Only the files that the export needs are downloaded."""

import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from t5serve.bundle.manifest import Architecture, Classifier, Decoding
from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint import weight_files
from t5serve_export.checkpoint.cross_encoder import read_classifier
from t5serve_export.checkpoint.families import FAMILIES, find_family, model_type_of, with_model_type
from t5serve_export.checkpoint.families.family import Family
from t5serve_export.checkpoint.generation_config import read_decoding
from t5serve_export.checkpoint.lora.adapter import (
    PEFT_CONFIG,
    Adapter,
    fetch_named_adapter,
    fetch_peft_adapter,
    open_base_model,
)
from t5serve_export.checkpoint.repository import Repository, validation_error
from t5serve_export.checkpoint.sentence_modules import SentenceFiles, read_sentence_modules
from t5serve_export.checkpoint.tokenizer_files import (
    fetch_tokenizer,
    has_tokenizer,
    may_hold_tokenizer,
    tokenizer_not_found,
)

if TYPE_CHECKING:
    from t5serve_export.checkpoint.single_file import SingleFile
    from t5serve_export.checkpoint.tensor_files import LazyTensor

CONFIG = "config.json"


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]  # config.json, or what stands in for it
    family: Family
    architecture: Architecture
    decoding: Decoding | None  # only if the decoder is to be exported
    weight_files: list[Path]
    tensors: dict[str, "LazyTensor"]  # by transformers' names, dequantized, with any adapter merged
    tokenizer: Any  # transformers'
    sentence: SentenceFiles | None = None
    classifier: Classifier | None = None
    adapter: str | None = None
    revision: str | None = None


class _MatchedFile(NamedTuple):
    """A single file that is open already, and matches the config.json beside it."""

    file: "SingleFile"
    tokenizer: Path | bytes  # its folder, or the SentencePiece model that the file holds


def fetch_checkpoint(options: ExportOptions) -> Checkpoint:
    repository, subfolder, filename = _locate(options)
    if filename is not None and not _is_saved_model(repository, subfolder / filename):
        return _fetch_single_file(options, repository, subfolder / filename)
    return _fetch_saved_model(options, repository, subfolder, filename)


def _locate(options: ExportOptions) -> tuple[Repository, Path, str | None]:
    """The repository, the subfolder in it, and the name of the weights if the user gave one."""
    model = Path(options.model)
    if options.revision is not None and model.exists():
        kind = "folder" if model.is_dir() else "file"
        raise SetupError(f"--revision is for models on the Hub, and {model} is a {kind}.")
    if model.is_file():
        if options.subfolder is not None or options.filename is not None:
            raise SetupError(f"{model} is a file, so leave out --subfolder and --filename.")
        return Repository(str(model.parent)), Path(), model.name

    repository = Repository(options.model, options.revision)
    subfolder = Path(options.subfolder or "")
    if options.filename is None:
        return repository, subfolder, None
    path = subfolder / options.filename
    if not repository.has(path):
        raise repository.not_found(f"{path}. {weight_files.suggest_filename(repository, path.parent)}".strip())
    return repository, path.parent, path.name


def _is_saved_model(repository: Repository, path: Path) -> bool:
    """Whether the weights have a name that `save_pretrained` gives, and so belong to the config.json beside them."""
    return bool(weight_files.SAVED_NAME.fullmatch(path.name)) and repository.has(path.with_name(CONFIG))


def _fetch_single_file(options: ExportOptions, repository: Repository, path: Path) -> Checkpoint:
    """Load one file of weights. The files beside it may be other models', so they are used only if they match it."""
    if path.suffix not in weight_files.SINGLE_FILE_SUFFIXES:
        kinds = ", ".join(weight_files.SINGLE_FILE_SUFFIXES)
        raise SetupError(f"{path.name} is not a file of weights. Their names end in one of {kinds}.")
    adapters = _select_adapters(options, None)
    adjacent = _read_adjacent_config(repository, path)
    tokenizer_folder = None
    if options.tokenizer is not None or has_tokenizer(repository, path.parent):
        tokenizer_folder = fetch_tokenizer(repository, path.parent, options.tokenizer)
    elif not may_hold_tokenizer(repository, path):
        raise tokenizer_not_found(path.name)

    # These import torch and transformers, which a mistake in the options need not wait for.
    from t5serve_export.checkpoint.single_file import infer_config, open_single_file
    from t5serve_export.checkpoint.state_dict import config_mismatch
    from t5serve_export.checkpoint.tokenizer import load_tokenizer, load_tokenizer_folder

    if tokenizer_folder is not None and repository.is_remote:
        load_tokenizer_folder(tokenizer_folder, "t5", sys.maxsize)  # a faulty one is refused before the download
    file = open_single_file(repository.fetch(path))
    saved_tokenizer = tokenizer_folder if options.tokenizer else file.sentencepiece_model or tokenizer_folder
    if saved_tokenizer is None:
        raise tokenizer_not_found(path.name)
    cause = config_mismatch(file.tensors, *adjacent) if adjacent else "It describes no model that t5serve reads."
    if cause is None:
        return _fetch_saved_model(options, repository, path.parent, path.name, _MatchedFile(file, saved_tokenizer))
    if repository.has(path.with_name(CONFIG)):
        progress.note(f"The config.json beside {path.name} is another model's, and is ignored. {cause}")

    config = infer_config(file, decoder=options.decoder)
    family = find_family(config)
    architecture, decoding = _read_architecture(options, family, path, config, {})
    tokenizer = load_tokenizer(saved_tokenizer, architecture)
    if options.tokenizer is None and saved_tokenizer == tokenizer_folder and not _appends_t5_eos(tokenizer):
        raise SetupError(f"The tokenizer beside {path.name} is not a T5's. Name the model's own with --tokenizer.")
    return Checkpoint(
        config=config,
        family=family,
        architecture=architecture,
        decoding=decoding,
        weight_files=[file.path],
        tensors=_prepare_tensors(file.tensors, family, adapters),
        tokenizer=tokenizer,
        adapter=_adapter_name(adapters),
        revision=repository.commit,
    )


def _appends_t5_eos(tokenizer: Any) -> bool:
    return bool(tokenizer.convert_ids_to_tokens(tokenizer("a").input_ids[-1]) == "</s>")


def _read_adjacent_config(repository: Repository, path: Path) -> tuple[Family, Architecture] | None:
    """The model that the config.json beside a single file describes, if it is of a family that we know."""
    config_path = path.with_name(CONFIG)
    config = repository.read(config_path, dict[str, Any], optional=True)
    model_type = model_type_of(config)
    if model_type not in FAMILIES:
        return None
    family = FAMILIES[model_type]
    try:
        return family, family.encoder.read(config | {"model_type": model_type})
    except ValidationError as error:
        if all(detail["type"] == "missing" for detail in error.errors()):
            return None  # it has no sizes to compare with the file's
        raise validation_error(config_path, error) from None


def _fetch_saved_model(
    options: ExportOptions,
    repository: Repository,
    root: Path,
    filename: str | None,
    matched: _MatchedFile | None = None,
) -> Checkpoint:
    """Load a folder that `save_pretrained` wrote, in transformers, sentence-transformers, diffusers or PEFT."""
    sentence = read_sentence_modules(repository, root)
    subfolder = sentence.transformer if sentence else root

    # An adapter with no weights beside it takes them, and the config, from its base model.
    base, base_subfolder = repository, subfolder
    own_adapter = None
    if repository.has(subfolder / PEFT_CONFIG):
        own_adapter = fetch_peft_adapter(repository, subfolder)
        if filename is None and not weight_files.saved_weights(repository, subfolder):
            base, base_subfolder = open_base_model(own_adapter), Path()
    adapters = _select_adapters(options, own_adapter)

    # The small files are checked before any weights are downloaded.
    config = _read_config(base, base_subfolder)
    family = _family_of(base, base_subfolder, config)
    generation_config = {}
    if options.decoder:
        generation_config = base.read(base_subfolder / "generation_config.json", dict[str, Any], optional=True)
    architecture, decoding = _read_architecture(options, family, base_subfolder / CONFIG, config, generation_config)
    filename = filename or config.get("transformers_weights") or weight_files.choose_weights(base, base_subfolder)
    if matched:
        saved_tokenizer = matched.tokenizer
    elif options.tokenizer is not None or has_tokenizer(repository, subfolder):
        saved_tokenizer = fetch_tokenizer(repository, subfolder, options.tokenizer)
    else:
        saved_tokenizer = fetch_tokenizer(base, base_subfolder, None)

    # These import torch and transformers, which a mistake in the options need not wait for.
    from t5serve_export.checkpoint.tensor_files import open_tensors
    from t5serve_export.checkpoint.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(saved_tokenizer, architecture, lowercase=bool(sentence and sentence.lowercase))
    if matched:
        files, stored = [matched.file.path], matched.file.tensors
    else:
        is_needed = partial(family.needs, decoder=options.decoder)
        files = weight_files.fetch_weights(base, base_subfolder / filename, is_needed)
        stored = open_tensors(files)

    tensors = _prepare_tensors(stored, family, adapters)
    return Checkpoint(
        config=config,
        family=family,
        architecture=architecture,
        decoding=decoding,
        weight_files=files,
        tensors=tensors,
        tokenizer=tokenizer,
        sentence=sentence,
        classifier=None if sentence else read_classifier(repository, root, config, tensors, tokenizer),
        adapter=_adapter_name(adapters),
        revision=repository.commit,
    )


def _prepare_tensors(
    stored: dict[str, "LazyTensor"], family: Family, adapters: list[Adapter]
) -> dict[str, "LazyTensor"]:
    from t5serve_export.checkpoint.lora.merge import merge_adapter
    from t5serve_export.checkpoint.state_dict import standardize

    tensors = standardize(stored, family)
    for adapter in adapters:
        tensors = merge_adapter(tensors, adapter, family)
    return tensors


def _read_config(repository: Repository, subfolder: Path) -> dict[str, Any]:
    path = subfolder / CONFIG
    if not repository.has(path):
        hint = weight_files.suggest_filename(repository, subfolder)
        hint = hint or "If the encoder is in a subfolder, name it with --subfolder."
        raise repository.not_found(f"{path}, so it is neither a checkpoint nor a bundle. {hint}")
    return with_model_type(repository.read(path, dict[str, Any]))


def _family_of(repository: Repository, subfolder: Path, config: dict[str, Any]) -> Family:
    """The config's family. If the config is another kind of model's, as Wan's is, the error names any T5 file."""
    try:
        return find_family(config)
    except SetupError as error:
        has_t5_file = any("t5" in name.lower() for name in repository.file_names(subfolder))
        hint = weight_files.suggest_filename(repository, subfolder) if has_t5_file else ""
        raise SetupError(f"{error} {hint}".strip()) from None


def _read_architecture(
    options: ExportOptions, family: Family, config_path: Path, config: dict[str, Any], generation_config: dict[str, Any]
) -> tuple[Architecture, Decoding | None]:
    try:
        architecture = family.encoder.read(config)
        if options.decoder:
            return architecture, read_decoding(family, config, generation_config, options.precision)
        return architecture, None
    except ValidationError as error:
        raise validation_error(config_path, error) from None


def _select_adapters(options: ExportOptions, own_adapter: Adapter | None) -> list[Adapter]:
    """The adapters to merge, in order: MODEL's own, then --adapter. --adapter-strength is for the last."""
    adapters = [own_adapter] if own_adapter else []
    if options.adapter is not None and (named := fetch_named_adapter(options.adapter)) != own_adapter:
        adapters.append(named)
    if adapters:
        adapters[-1] = replace(adapters[-1], strength=options.adapter_strength)
    elif options.adapter_strength != 1:
        raise SetupError("--adapter-strength needs a LoRA. Name one with --adapter.")
    return adapters


def _adapter_name(adapters: list[Adapter]) -> str | None:
    return adapters[-1].name if adapters else None
