"""Read what sentence-transformers applies after the encoder. What we cannot apply is refused, never dropped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from t5serve.bundle.manifest import Module, PoolingMode, SentenceModel
from t5serve.bundle.options import public_name
from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.repository import Repository

MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
# The first versions named that file after the architecture. The first that exists is read.
ARCHITECTURES = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"]

DENSE_ACTIVATIONS: dict[str, Literal["identity", "tanh", "relu", "sigmoid"]] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
}
MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
# Older files have a flag for each mode. Their results are joined in this order.
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# sentence-transformers leaves the prompt out of these models' pooling, whatever their files say.
INSTRUCTOR_MODELS = ("hkunlp/instructor-base", "hkunlp/instructor-large", "hkunlp/instructor-xl")


@dataclass(frozen=True)
class SentenceFiles:
    model: SentenceModel
    transformer: Path  # its subfolder
    lowercase: bool
    pooling_folder: Path
    dense_files: dict[int, Path]  # by the module's index


class _ModuleEntry(BaseModel):
    path: str
    type: str


class _ModelConfig(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _NoOtherSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _TransformerConfig(_NoOtherSettings):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], dict[str, Literal["forward", "last_hidden_state"]]] = {}
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    unpad_inputs: bool | None = None  # changes the speed only


class _NormalizeConfig(_NoOtherSettings):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class _DenseConfig(_NormalizeConfig):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


def read_sentence_modules(repository: Repository, root: Path) -> SentenceFiles | None:
    """Read modules.json and the modules' configs. None if this is no embedding model of sentence-transformers."""
    if not repository.has(root / "modules.json"):
        return None
    config = repository.read(root / MODEL_CONFIG, _ModelConfig, optional=True)
    if config.model_type == "CrossEncoder":
        return None
    entries = repository.read(root / "modules.json", list[_ModuleEntry])
    _check_order(entries)
    transformer_entry, pooling_entry, *later_entries = entries

    modules = []
    dense_files = {}
    for index, entry in enumerate(later_entries):
        if entry.type.endswith("Dense"):
            modules.append(_read_dense(repository, root / entry.path))
            dense_files[index] = _fetch_dense_weights(repository, root / entry.path)
        else:
            repository.read(root / entry.path / "config.json", _NormalizeConfig, optional=True)
            modules.append(Module(kind="normalize"))

    folder = root / transformer_entry.path
    transformer = _read_transformer(repository, folder)
    pooling_config = root / pooling_entry.path / "config.json"
    pooling = repository.read(pooling_config, dict[str, Any])
    prompts = {name: prompt or "" for name, prompt in config.prompts.items()}
    model = SentenceModel(
        pooling=_read_modes(pooling),
        pool_prompt=_pools_prompt(repository.name, pooling),
        modules=modules,
        dimensions=config.truncate_dim,
        max_length=transformer.max_seq_length or _tokenizer_limit(repository, folder),
        prompts=prompts,
        default_prompt=prompts.get(config.default_prompt_name or "", ""),
    )
    pooling_folder = repository.fetch(pooling_config).parent
    return SentenceFiles(model, folder, transformer.do_lower_case, pooling_folder, dense_files)


def _tokenizer_limit(repository: Repository, folder: Path) -> int | None:
    config = repository.read(folder / "tokenizer_config.json", dict[str, Any], optional=True)
    limit = config.get("model_max_length") or config.get("max_len")
    if not limit or limit > 10**9:  # transformers writes 1e30 for no limit
        return None
    return int(limit)


def _check_order(entries: list[_ModuleEntry]) -> None:
    allowed_by_index = {0: ["Transformer"], 1: ["Pooling"]}
    for index, entry in enumerate(entries):
        allowed = allowed_by_index.get(index, ["Dense", "Normalize"])
        class_name = entry.type.rpartition(".")[2]
        if not entry.type.startswith("sentence_transformers.") or class_name not in allowed:
            raise SetupError(
                f"Module {index} in modules.json is {entry.type}, which t5serve cannot apply there. "
                "It applies a Transformer, a Pooling, and then any Dense and Normalize modules."
            )
    if len(entries) < 2:
        raise SetupError("modules.json has no Pooling module. To serve the bare encoder, remove that file.")


def _read_transformer(repository: Repository, folder: Path) -> _TransformerConfig:
    for architecture in ARCHITECTURES:
        path = folder / f"sentence_{architecture}_config.json"
        if repository.has(path):
            return repository.read(path, _TransformerConfig)
    return _TransformerConfig()


def _read_modes(pooling: dict[str, Any]) -> list[PoolingMode]:
    flagged = [mode for flag, mode in MODE_FLAGS.items() if pooling.get(flag)]
    names = pooling.get("pooling_mode") or flagged or "mean"
    if isinstance(names, str):
        names = [names]
    for name in names:
        if name not in MODES:
            raise SetupError(f"The pooling mode {name!r} is not supported. Known: {', '.join(MODES)}.")
    return [MODES[name] for name in names]


def _pools_prompt(model: str, pooling: dict[str, Any]) -> bool:
    if model in INSTRUCTOR_MODELS:
        return False
    include_prompt = bool(pooling.get("include_prompt", True))
    if include_prompt and "instructor" in public_name(model).lower():
        progress.note(
            "The prompt is pooled with the text, as sentence-transformers does for this copy. "
            'An Instructor model needs "include_prompt": false in its Pooling config.'
        )
    return include_prompt


def _read_dense(repository: Repository, folder: Path) -> Module:
    function = repository.read(folder / "config.json", _DenseConfig).activation_function
    class_name = function.rpartition(".")[2]
    if not function.startswith("torch.") or class_name not in DENSE_ACTIVATIONS:
        raise SetupError(f"{folder} has the activation {function}. Supported: {', '.join(DENSE_ACTIVATIONS)}.")
    return Module(kind="dense", activation=DENSE_ACTIVATIONS[class_name])


def _fetch_dense_weights(repository: Repository, folder: Path) -> Path:
    if repository.has(folder / "model.safetensors"):
        return repository.fetch(folder / "model.safetensors")
    return repository.fetch(folder / "pytorch_model.bin")
