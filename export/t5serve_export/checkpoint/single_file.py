"""Find the T5 in a single file of weights, as ComfyUI keeps them, and infer its config from the tensors' shapes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.families.family import TIED_TOKEN_TABLES
from t5serve_export.checkpoint.gguf_file import open_gguf_file
from t5serve_export.checkpoint.quantization import check_quantization
from t5serve_export.checkpoint.tensor_files import LazyTensor, open_tensors
from t5serve_export.checkpoint.tokenizer_files import TOKENIZER_TENSOR
from t5serve_export.checkpoint.wan_names import from_wan_names

MARKER = "block.0.layer.0.SelfAttention."  # in the names of a T5 stack, whatever their prefix
FIRST_ATTENTION = "encoder.block.0.layer.0.SelfAttention"
FIRST_FEED_FORWARD = "encoder.block.0.layer.1.DenseReluDense"
SECOND_BIAS = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"


@dataclass(frozen=True)
class SingleFile:
    path: Path
    tensors: dict[str, LazyTensor]  # by transformers' names
    sentencepiece_model: bytes | None  # the tokenizer, if the file holds one
    config: dict[str, Any]  # the entries of config.json that a GGUF file states


def open_single_file(path: Path) -> SingleFile:
    if path.suffix == ".gguf":
        stored, sentencepiece_model, config = open_gguf_file(path)
    else:
        stored, sentencepiece_model, config = open_tensors([path]), None, {}
    stored = from_wan_names(stored)
    prefix = _encoder_prefix(path, stored)
    if prefix is None:
        return SingleFile(path, stored, sentencepiece_model, config)  # a BERT, perhaps, with its config beside it
    return SingleFile(
        path, _select_t5(stored, prefix), sentencepiece_model or _stored_tokenizer(stored, prefix), config
    )


def _encoder_prefix(path: Path, stored: dict[str, LazyTensor]) -> str | None:
    """What precedes `block.0` in the encoder's names, such as `text_encoders.t5xxl.transformer.encoder.`."""
    stacks = {name.partition(MARKER)[0] for name in stored if MARKER in name}
    encoders = sorted(stack for stack in stacks if not stack.endswith("decoder."))
    if len(encoders) > 1:
        raise SetupError(f"{path} holds several T5 encoders, under {' and '.join(encoders)} Save one alone.")
    return encoders[0] if encoders else None


def _select_t5(stored: dict[str, LazyTensor], encoder_prefix: str) -> dict[str, LazyTensor]:
    """The T5's tensors, under the names that a whole T5 model gives them."""
    if encoder_prefix.endswith("encoder."):
        old, new = encoder_prefix.removesuffix("encoder."), ""  # `shared` and a decoder may lie beside the encoder
    else:
        old, new = encoder_prefix, "encoder."  # as from `model.encoder.state_dict()`
    return {new + name.removeprefix(old): tensor for name, tensor in stored.items() if name.startswith(old)}


def _stored_tokenizer(stored: dict[str, LazyTensor], encoder_prefix: str) -> bytes | None:
    """The SentencePiece model nearest above the encoder. Wan's all-in-one file has `text_encoders.spiece_model`."""
    candidates = []
    for name in stored:
        if name.endswith(TOKENIZER_TENSOR) and encoder_prefix.startswith(name.removesuffix(TOKENIZER_TENSOR)):
            candidates.append(name)
    return stored[max(candidates, key=len)].read_bytes() if candidates else None


def infer_config(file: SingleFile, *, decoder: bool) -> dict[str, Any]:
    """The config.json that the file would have. Entries that the file does not determine are assumed, and printed."""
    _check_is_encoder(file)
    check_quantization(file.tensors)
    attention_width, d_model = _matrix_shape(file, f"{FIRST_ATTENTION}.q.weight")
    num_buckets, num_heads = _matrix_shape(file, f"{FIRST_ATTENTION}.relative_attention_bias.weight")
    _, d_ff = _matrix_shape(file, f"{FIRST_FEED_FORWARD}.wo.weight")
    vocab_size, _ = _matrix_shape(file, *TIED_TOKEN_TABLES)
    measured = {
        "model_type": "umt5" if SECOND_BIAS in file.tensors else "t5",
        "vocab_size": vocab_size,
        "d_model": d_model,
        "d_kv": attention_width // num_heads,
        "d_ff": d_ff,
        "num_heads": num_heads,
        "num_layers": _count_layers(file, "encoder"),
        "num_decoder_layers": _count_layers(file, "decoder") or None,
        "relative_attention_num_buckets": num_buckets,
    }

    # A gate marks T5 1.1. With none, the model is a T5 1.0.
    gated = f"{FIRST_FEED_FORWARD}.wi_1.weight" in file.tensors
    assumed: dict[str, Any] = {
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "layer_norm_epsilon": 1e-6,
        "relative_attention_max_distance": 128,
    }
    if decoder:
        assumed["tie_word_embeddings"] = not gated or "lm_head.weight" not in file.tensors
        assumed["decoder_start_token_id"] = 0
    guesses = [f"{name}={value}" for name, value in assumed.items() if name not in file.config]
    progress.note(f"{file.path.name} has no config.json of its own, so these are assumed: {', '.join(guesses)}.")
    return assumed | file.config | measured


def _check_is_encoder(file: SingleFile) -> None:
    if _count_layers(file, "encoder"):
        return
    if _count_layers(file, "decoder"):
        raise SetupError(f"{file.path} holds only a decoder, and t5serve needs the encoder.")
    if not file.tensors:
        raise SetupError(f"{file.path} holds no tensors.")
    raise SetupError(f"{file.path} is not a T5 encoder. Its first tensor is {min(file.tensors)[:80]}.")


def _matrix_shape(file: SingleFile, *names: str) -> tuple[int, ...]:
    """The shape of the first of these matrices that the file has."""
    for name in names:
        if name in file.tensors and len(file.tensors[name].shape) == 2:
            return file.tensors[name].shape
    raise SetupError(f"{file.path} is not a whole T5 encoder: it has no matrix {names[0]}.")


def _count_layers(file: SingleFile, stack: str) -> int:
    indices = {name.split(".")[2] for name in file.tensors if name.startswith(f"{stack}.block.")}
    return len(indices)
