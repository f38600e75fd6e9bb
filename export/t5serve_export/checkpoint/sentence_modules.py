"""Read what sentence-transformers applies after the encoder. What we cannot apply is refused, never dropped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from t5serve.bundle.manifest import Module, PoolingMode, SentenceModel
from t5serve.errors import SetupError
from t5serve_export.checkpoint.repository import Repository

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
FLAGS = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]


@dataclass(frozen=True)
class SentenceFiles:
    model: SentenceModel
    transformer: Path  # its subfolder
    lowercase: bool
    dense_files: dict[int, Path]  # by the module's index


class _Entry(BaseModel):
    path: str
    type: str


class _Model(BaseModel):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _Known(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Transformer(_Known):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], dict[str, Literal["forward", "last_hidden_state"]]] = {}
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    unpad_inputs: bool | None = None  # changes the speed only


class _Normalize(_Known):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class _Dense(_Normalize):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


def read_sentence_modules(repository: Repository, root: Path) -> SentenceFiles | None:
    if not repository.has(root / "modules.json"):
        return None
    entries = repository.read(root / "modules.json", list[_Entry])
    for index, entry in enumerate(entries):
        allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(index, 2)]
        if not entry.type.startswith("sentence_transformers.") or entry.type.rpartition(".")[2] not in allowed:
            raise SetupError(
                f"Module {index} in modules.json is {entry.type}, which t5serve cannot apply there. "
                "It applies a Transformer, a Pooling, and then any Dense and Normalize modules."
            )
    if len(entries) < 2:
        raise SetupError("modules.json has no Pooling module. To serve the bare encoder, remove that file.")

    modules, dense_files = [], {}
    for index, entry in enumerate(entries[2:]):
        if entry.type.endswith("Dense"):
            module, dense_files[index] = _read_dense(repository, root / entry.path)
        else:
            repository.read(root / entry.path / "config.json", _Normalize, optional=True)
            module = Module(kind="normalize")
        modules.append(module)

    settings = repository.read(root / "config_sentence_transformers.json", _Model, optional=True)
    folder = root / entries[0].path
    transformer = repository.read(folder / "sentence_bert_config.json", _Transformer, optional=True)
    limit = repository.read(folder / "tokenizer_config.json", dict[str, Any], optional=True).get("model_max_length")
    pooling = repository.read(root / entries[1].path / "config.json", dict[str, Any])
    prompts = {name: prompt or "" for name, prompt in settings.prompts.items()}
    model = SentenceModel(
        pooling=_read_modes(pooling),
        pool_prompt=pooling.get("include_prompt", True),
        modules=modules,
        dimensions=settings.truncate_dim,
        max_length=transformer.max_seq_length or (limit if limit and limit < 10**9 else None),  # 1e30 is no limit
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
    )
    return SentenceFiles(model, folder, transformer.do_lower_case, dense_files)


def _read_modes(config: dict[str, Any]) -> list[PoolingMode]:
    flagged = [mode for mode, flag in zip(MODES, FLAGS, strict=True) if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    named = [named] if isinstance(named, str) else named
    if unknown := set(named) - MODES.keys():
        raise SetupError(f"The pooling mode {unknown.pop()!r} is not supported. Known: {', '.join(MODES)}.")
    return [MODES[mode] for mode in named]


def _read_dense(repository: Repository, folder: Path) -> tuple[Module, Path]:
    function = repository.read(folder / "config.json", _Dense).activation_function
    if not function.startswith("torch.") or (name := function.rpartition(".")[2]) not in DENSE_ACTIVATIONS:
        raise SetupError(f"{folder} has the activation {function}. Supported: {', '.join(DENSE_ACTIVATIONS)}.")
    weights = "model.safetensors" if repository.has(folder / "model.safetensors") else "pytorch_model.bin"
    return Module(kind="dense", activation=DENSE_ACTIVATIONS[name]), repository.fetch(folder / weights)
