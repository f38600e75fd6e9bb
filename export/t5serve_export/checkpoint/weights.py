"""A checkpoint's tensors under our model's names, read one at a time."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from t5serve.bundle.manifest import Architecture
from t5serve.errors import SetupError
from t5serve_export.checkpoint.cross_encoder import HEAD_TENSORS
from t5serve_export.checkpoint.families.family import StackFormat
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.checkpoint.sentence_modules import SentenceFiles
from t5serve_export.checkpoint.tensor_files import LazyTensor, read_tensors, save_tensors
from t5serve_export.model.buckets import bucket_lookup
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder

StackName = Literal["encoder", "decoder"]
Shapes = dict[str, tuple[int, ...]]

TOKENS = "embedding.tokens.weight"
POSITIONS = "embedding.positions.weight"


class StackWeights(Mapping[str, Tensor]):
    """Looking a tensor up reads it: in float32, or in the 16-bit type that holds its exact value."""

    def __init__(self, tensors: dict[str, LazyTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name].read()
        if tensor.dtype in (torch.float16, torch.bfloat16):
            return tensor
        return tensor.float()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors  # Mapping's own would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def stack_weights(checkpoint: Checkpoint, stack: StackName) -> Mapping[str, Tensor]:
    """The `state_dict` of our Encoder or Decoder. Names and shapes are checked here, and no data is read."""
    stack_format, model = _empty_stack(checkpoint, stack)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    tensors = {}
    for saved_name in filter(stack_format.owns, checkpoint.tensors):
        name = stack_format.our_name(saved_name)
        if name is None or name not in shapes:
            raise SetupError(f"The checkpoint has a tensor that its config does not explain: {saved_name}.")
        tensors[name] = checkpoint.tensors[saved_name]
        if not tensors[name].is_float:
            raise SetupError(f"{saved_name} holds integers. Quantized weights must be GGUF or ComfyUI's fp8.")
    _add_computed(tensors, shapes, model.arch)

    missing = [name for name in shapes if name not in tensors]
    if missing:
        example = stack_format.their_name(missing[0])
        raise SetupError(f"The checkpoint lacks {len(missing)} of the {stack}'s tensors, such as {example}.")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise SetupError(
                f"{stack_format.their_name(name)} has the shape {list(tensors[name].shape)}, "
                f"but the config implies {list(shape)}."
            )
    return StackWeights({name: tensors[name] for name in shapes})


def _empty_stack(checkpoint: Checkpoint, stack: StackName) -> tuple[StackFormat, Encoder | Decoder]:
    with torch.device("meta"):
        if stack == "encoder":
            return checkpoint.family.encoder, Encoder(checkpoint.architecture)
        assert checkpoint.family.decoder and checkpoint.decoding
        return checkpoint.family.decoder, Decoder(checkpoint.decoding.architecture)


def _add_computed(tensors: dict[str, LazyTensor], shapes: Shapes, arch: Architecture) -> None:
    """Add the tensors that checkpoints leave out, and flatten Marian's output bias."""
    if arch.positions == "sinusoidal":
        waves = partial(sinusoids, arch.num_positions, arch.d_model)
        tensors.setdefault(POSITIONS, LazyTensor(shapes[POSITIONS], waves))
    if "head.weight" in shapes and TOKENS in tensors:
        tensors.setdefault("head.weight", tensors[TOKENS])
    if "head.bias" in shapes:
        zeros = LazyTensor((1, arch.vocab_size), partial(torch.zeros, 1, arch.vocab_size))
        row = tensors.get("head.bias", zeros)  # Marian stores it as [1, vocabulary]
        tensors["head.bias"] = LazyTensor(row.shape[-1:], lambda: row.read().flatten())


def sinusoids(num_positions: int, d_model: int) -> Tensor:
    """Waves whose lengths grow geometrically from 2 pi to 10,000 times that. Marian puts all sines first."""
    rates = 10000 ** (-torch.arange(0, d_model, 2, dtype=torch.float64) / d_model)
    angles = torch.arange(num_positions)[:, None] * rates
    return torch.cat([angles.sin(), angles[:, : d_model // 2].cos()], dim=1).float()


def save_bias(checkpoint: Checkpoint, path: Path) -> None:
    """The learned tables and the bucket lookup of each stack that has them, even if the decoder is not exported."""
    arch = checkpoint.architecture
    saved = {}
    for stack, stack_format in (("encoder", checkpoint.family.encoder), ("decoder", checkpoint.family.decoder)):
        if stack_format and (tables := _read_bias_tables(checkpoint.tensors, stack_format)):
            lookup = bucket_lookup(arch.num_buckets, arch.max_distance, bidirectional=stack == "encoder")
            saved[f"{stack}.tables"] = torch.stack(tables)
            saved[f"{stack}.lookup"] = lookup.int()
    save_tensors(saved, path)


def _read_bias_tables(stored: dict[str, LazyTensor], stack_format: StackFormat) -> list[Tensor]:
    renamed = {stack_format.our_name(name): tensor for name, tensor in stored.items()}
    tables: list[Tensor] = []
    while table := renamed.get(f"biases.{len(tables)}.weight"):
        tables.append(table.read().float())
    return tables


def save_modules(checkpoint: Checkpoint, path: Path) -> None:
    """The layers that come after the encoder, if any: a sentence model's Dense modules, or a cross-encoder's head."""
    if checkpoint.sentence is not None:
        save_tensors(_read_dense_modules(checkpoint.sentence, checkpoint.architecture.d_model), path)
    elif checkpoint.classifier is not None:
        head = {ours: checkpoint.tensors[theirs].read().float() for theirs, ours in HEAD_TENSORS.items()}
        save_tensors(head, path)


def _read_dense_modules(sentence: SentenceFiles, d_model: int) -> dict[str, Tensor]:
    tensors = {}
    width = d_model * len(sentence.model.pooling)
    for index, file in sentence.dense_files.items():
        dense = read_tensors([file])
        weight = dense.get("linear.weight")
        if weight is None or weight.shape[1] != width:
            raise SetupError(f"{file} is not a Dense module for vectors of {width} numbers.")
        width = len(weight)
        tensors[f"{index}.weight"] = weight.float()
        tensors[f"{index}.bias"] = dense.get("linear.bias", torch.zeros(width)).float()
    return tensors
