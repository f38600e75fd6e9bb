"""Read a checkpoint's tensors into our encoder, and its bias tables into the bundle."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from t5serve.errors import SetupError
from t5serve.runtime.manifest import Architecture
from t5serve_export.buckets import bucket_lookup
from t5serve_export.families import DECODER_TABLE, is_encoder_weight, our_name
from t5serve_export.model import Encoder


def read_tensors(files: list[Path]) -> dict[str, Tensor]:
    """All tensors of the checkpoint by its own names. They are mapped, so an unused one costs no memory."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= safetensors.torch.load_file(file)
            else:
                tensors |= torch.load(file, map_location="cpu", weights_only=True)  # runs no pickled code
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise SetupError(f"Cannot read the weights in {file}: {cause}") from None
    return tensors


def build_encoder(arch: Architecture, tensors: dict[str, Tensor]) -> Encoder:
    with torch.device("meta"):
        encoder = Encoder(arch)
    shapes = {name: tensor.shape for name, tensor in encoder.state_dict().items()}
    state = {}
    for name in filter(is_encoder_weight, tensors):
        ours = our_name(name)
        if ours is None or ours not in shapes:
            raise SetupError(f"The checkpoint has an encoder tensor that config.json does not explain: {name}.")
        if tensors[name].shape != shapes[ours]:
            raise SetupError(
                f"{name} has the shape {list(tensors[name].shape)}, but config.json implies {list(shapes[ours])}."
            )
        state[ours] = tensors[name].float()
    if missing := sorted(shapes.keys() - state.keys()):
        raise SetupError(f"The checkpoint lacks {len(missing)} of the encoder's tensors, such as {missing[0]}.")
    encoder.load_state_dict(state, assign=True)
    return encoder.requires_grad_(False)


def save_bias(encoder: Encoder, tensors: dict[str, Tensor], path: Path) -> None:
    """The learned tables and the bucket lookup of each stack that the checkpoint has."""
    arch = encoder.arch
    tables: dict[str, list[Tensor]] = {"encoder": list(encoder.biases.parameters()), "decoder": []}
    while (name := DECODER_TABLE.format(len(tables["decoder"]))) in tensors:
        tables["decoder"].append(tensors[name].float())
    saved = {}
    for stack, found in tables.items():
        if found:
            saved[f"{stack}.tables"] = torch.stack(found)
            saved[f"{stack}.lookup"] = bucket_lookup(
                arch.num_buckets, arch.max_distance, bidirectional=stack == "encoder"
            ).int()
    # Not save_file, which makes a file that only its owner can read.
    path.write_bytes(safetensors.torch.save(saved))
