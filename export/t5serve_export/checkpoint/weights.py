"""A checkpoint's tensors under our model's names, read one at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from t5serve.errors import SetupError
from t5serve_export.checkpoint.cross_encoder import HEAD_TENSORS
from t5serve_export.checkpoint.families.family import StackFormat
from t5serve_export.checkpoint.loader import Checkpoint
from t5serve_export.checkpoint.sentence_modules import SentenceFiles
from t5serve_export.checkpoint.state_dict import StackName, to_state_dict
from t5serve_export.checkpoint.tensor_files import LazyTensor, open_tensors, save_tensors
from t5serve_export.model.buckets import bucket_lookup


class StackWeights(Mapping[str, Tensor]):
    """A `state_dict` that reads each tensor when it is looked up. 16-bit floats stay so, and the rest is float32."""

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
    """The `state_dict` of our Encoder or Decoder. No data is read yet."""
    return StackWeights(stack_tensors(checkpoint, stack))


def stack_tensors(checkpoint: Checkpoint, stack: StackName) -> dict[str, LazyTensor]:
    arch = checkpoint.architecture
    if stack == "decoder":
        assert checkpoint.decoding
        arch = checkpoint.decoding.architecture
    return to_state_dict(checkpoint.tensors, checkpoint.family, stack, arch)


def save_bias(checkpoint: Checkpoint, path: Path) -> None:
    """Write the bias tables and the bucket lookup of each stack that has them, even with no --decoder."""
    arch = checkpoint.architecture
    saved = {}
    for stack, stack_format in (("encoder", checkpoint.family.encoder), ("decoder", checkpoint.family.decoder)):
        if stack_format and (tables := _read_bias_tables(checkpoint.tensors, stack_format)):
            lookup = bucket_lookup(arch.num_buckets, arch.max_distance, bidirectional=stack == "encoder")
            saved[f"{stack}.tables"] = torch.stack(tables)
            saved[f"{stack}.lookup"] = lookup.int()
    save_tensors(saved, path)


def _read_bias_tables(stored: dict[str, LazyTensor], stack_format: StackFormat) -> list[Tensor]:
    renamed = {stack_format.model_name(name): tensor for name, tensor in stored.items()}
    tables: list[Tensor] = []
    while table := renamed.get(f"biases.{len(tables)}.weight"):
        tables.append(table.read().float())
    return tables


def save_modules(checkpoint: Checkpoint, path: Path) -> None:
    """Write any layers that come after the encoder: a sentence model's Dense modules, or a cross-encoder's head."""
    if checkpoint.sentence is not None:
        save_tensors(_read_dense_modules(checkpoint.sentence, checkpoint.architecture.d_model), path)
    elif checkpoint.classifier is not None:
        head = {ours: checkpoint.tensors[theirs].read().float() for theirs, ours in HEAD_TENSORS.items()}
        save_tensors(head, path)


def _read_dense_modules(sentence: SentenceFiles, d_model: int) -> dict[str, Tensor]:
    tensors = {}
    width = d_model * len(sentence.model.pooling)
    for index, file in sentence.dense_files.items():
        dense = {name: tensor.read() for name, tensor in open_tensors([file]).items()}
        weight = dense.get("linear.weight")
        if weight is None or weight.shape[1] != width:
            raise SetupError(f"{file} is not a Dense module for vectors of {width} numbers.")
        width = len(weight)
        tensors[f"{index}.weight"] = weight.float()
        tensors[f"{index}.bias"] = dense.get("linear.bias", torch.zeros(width)).float()
    return tensors
