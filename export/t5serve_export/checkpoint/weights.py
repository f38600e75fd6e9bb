"""Read a checkpoint's tensors into our encoder and decoder, and its bias tables into the bundle."""

import zipfile
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor

from t5serve.bundle.manifest import Architecture
from t5serve.errors import SetupError
from t5serve_export.checkpoint.families.family import StackFormat
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.model.buckets import bucket_lookup
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder

Built = TypeVar("Built", Encoder, Decoder)


def read_tensors(files: list[Path]) -> dict[str, Tensor]:
    """All tensors of the files by their own names. They are mapped, so an unused one costs no memory."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= safetensors.torch.load_file(file)
            else:  # weights_only runs no pickled code. Only the newer format, a zip file, can be mapped.
                tensors |= torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except Exception as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise SetupError(f"Cannot read the weights in {file}: {cause}") from None
    return tensors


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Not safetensors' save_file, which makes a file that only its owner can read."""
    path.write_bytes(safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def load_encoder(checkpoint: Checkpoint) -> Encoder:
    return build(Encoder, checkpoint.architecture, checkpoint.family.encoder, read_tensors(checkpoint.weight_files))


def build(kind: type[Built], arch: Architecture, stack_format: StackFormat, tensors: dict[str, Tensor]) -> Built:
    with torch.device("meta"):
        stack = kind(arch)
    shapes = {name: tensor.shape for name, tensor in stack.state_dict().items()}
    state, origins = {}, {}
    for name in filter(stack_format.owns, tensors):
        ours = stack_format.our_name(name) or name
        state[ours], origins[ours] = tensors[name].float(), name
    _complete(state, shapes, arch)
    for ours, tensor in state.items():
        name = origins.get(ours, ours)
        if ours not in shapes:
            raise SetupError(f"The checkpoint has a tensor that config.json does not explain: {name}.")
        if tensor.shape != shapes[ours]:
            raise SetupError(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shapes[ours])}."
            )
    if missing := sorted(shapes.keys() - state.keys()):
        what = kind.__name__.lower()
        raise SetupError(f"The checkpoint lacks {len(missing)} of the {what}'s tensors, such as {missing[0]}.")
    stack.load_state_dict(state, assign=True)
    return stack.requires_grad_(False)


def _complete(state: dict[str, Tensor], shapes: dict[str, torch.Size], arch: Architecture) -> None:
    """Work out the tensors that checkpoints leave out, or hold in another form."""
    positions = "embedding.positions.weight"
    if arch.positions == "sinusoidal":
        state.setdefault(positions, sinusoids(arch.num_positions, arch.d_model))
    if "embedding.segments.weight" in state and positions in state:  # one text is all of the first segment
        state[positions] = state[positions] + state.pop("embedding.segments.weight")[0]
    if "head.weight" in shapes and "embedding.tokens.weight" in state:
        state.setdefault("head.weight", state["embedding.tokens.weight"])
    if "head.bias" in shapes:
        state["head.bias"] = state.get("head.bias", torch.zeros(arch.vocab_size)).flatten()


def sinusoids(num_positions: int, d_model: int) -> Tensor:
    """Waves whose lengths grow geometrically from 2 pi to 10,000 times that. Marian puts all sines first."""
    rates = 10000 ** (-torch.arange(0, d_model, 2, dtype=torch.float64) / d_model)
    angles = torch.arange(num_positions)[:, None] * rates
    return torch.cat([angles.sin(), angles[:, : d_model // 2].cos()], dim=1).float()


def save_bias(checkpoint: Checkpoint, path: Path) -> None:
    """The learned tables and the bucket lookup of each stack that has them, even if the decoder is not exported."""
    arch, tensors = checkpoint.architecture, read_tensors(checkpoint.weight_files)
    saved: dict[str, Tensor] = {}
    for stack, stack_format in {"encoder": checkpoint.family.encoder, "decoder": checkpoint.family.decoder}.items():
        ours = {stack_format.our_name(name): tensor for name, tensor in tensors.items()} if stack_format else {}
        if tables := [ours[name] for i in range(len(ours)) if (name := f"biases.{i}.weight") in ours]:
            lookup = bucket_lookup(arch.num_buckets, arch.max_distance, bidirectional=stack == "encoder")
            saved |= {f"{stack}.tables": torch.stack(tables).float(), f"{stack}.lookup": lookup.int()}
    save_tensors(saved, path)
