"""Turn a checkpoint's tensors into our model's `state_dict`, and check them against its config."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from t5serve.bundle.manifest import Architecture
from t5serve.errors import SetupError
from t5serve_export.checkpoint.families.family import Family, standard_name
from t5serve_export.checkpoint.quantization import dequantize
from t5serve_export.checkpoint.tensor_files import LazyTensor
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder

StackName = Literal["encoder", "decoder"]
Shapes = dict[str, tuple[int, ...]]

TOKENS = "embedding.tokens.weight"
POSITIONS = "embedding.positions.weight"


def standardize(stored: dict[str, LazyTensor], family: Family) -> dict[str, LazyTensor]:
    """The stored tensors, dequantized, under the names that transformers' base model gives them."""
    tensors = dequantize({standard_name(name): tensor for name, tensor in stored.items()})
    # A checkpoint may save a tied table under any one of its names. It gets all of them.
    saved = [tensors[name] for name in family.tied_names if name in tensors]
    if saved:
        for name in family.tied_names:
            tensors.setdefault(name, saved[0])
    return tensors


def config_mismatch(stored: dict[str, LazyTensor], family: Family, arch: Architecture) -> str | None:
    """How a config differs from the names and shapes of the encoder's tensors. None if it matches them."""
    tensors = standardize(stored, family)
    try:
        to_state_dict(tensors, family, "encoder", arch)
    except SetupError as error:
        return str(error)
    return None


def to_state_dict(
    stored: dict[str, LazyTensor], family: Family, stack: StackName, arch: Architecture
) -> dict[str, LazyTensor]:
    """The `state_dict` of our Encoder or Decoder. Names and shapes are checked here, and no data is read."""
    stack_format = family.encoder if stack == "encoder" else family.decoder
    assert stack_format is not None
    with torch.device("meta"):
        model = Encoder(arch) if stack == "encoder" else Decoder(arch)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    tensors = {}
    for saved_name in filter(stack_format.owns, stored):
        name = stack_format.model_name(saved_name)
        if name is None or name not in shapes:
            raise SetupError(f"The checkpoint has a tensor that its config does not explain: {saved_name}.")
        tensors[name] = stored[saved_name]
    if stack == "decoder" and not any(name.startswith("layers.") for name in tensors):
        raise SetupError("The checkpoint holds only an encoder. Leave out --decoder.")
    _add_computed(tensors, shapes, arch)

    missing = [name for name in shapes if name not in tensors]
    if missing:
        example = stack_format.checkpoint_name(missing[0])
        raise SetupError(f"The checkpoint lacks {len(missing)} of the {stack}'s tensors, such as {example}.")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise SetupError(
                f"{stack_format.checkpoint_name(name)} has the shape {list(tensors[name].shape)}, "
                f"but the config implies {list(shape)}."
            )
    return {name: tensors[name] for name in shapes}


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
    """Marian's position embeddings: all sines and then all cosines, with wavelengths from 2 pi to 20,000 pi."""
    rates = 10000 ** (-torch.arange(0, d_model, 2, dtype=torch.float64) / d_model)
    angles = torch.arange(num_positions)[:, None] * rates
    return torch.cat([angles.sin(), angles[:, : d_model // 2].cos()], dim=1).float()
