"""Bundles of any sizes, with weights of zero. The stubs compute nothing, so no checkpoint is needed."""

import numpy as np
import safetensors.numpy
import torch

from t5serve.bundle import folder as files
from t5serve.bundle.manifest import FORMAT_VERSION, Architecture, Decoding, Manifest, Probe, Tokenization
from t5serve_export.graph.write import write_stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder

T5 = Architecture(
    family="t5",
    vocab_size=200,
    d_model=96,
    d_kv=64,
    d_ff=160,
    num_layers=2,
    num_heads=2,
    norm_epsilon=1e-6,
    activation="gelu_tanh",
    gated=True,
    num_buckets=32,
    max_distance=128,
)
XXL = T5.model_copy(update={"d_model": 4096, "d_ff": 10240, "num_heads": 64})
MONO_T5_3B = T5.model_copy(
    update={"d_model": 1024, "d_kv": 128, "d_ff": 16384, "num_heads": 32, "num_layers": 24, "gated": False}
)
# Each choice is the other one than T5's.
CLASSIC = Architecture(
    family="marian",
    vocab_size=200,
    d_model=96,
    d_kv=32,
    d_ff=160,
    num_layers=2,
    num_heads=3,
    norm="layer_after",
    norm_epsilon=1e-5,
    activation="silu",
    linear_bias=True,
    attention_scale=32**-0.5,
    embedding_scale=96**0.5,
    embedding_norm=True,
    positions="learned",
    num_positions=2048,
    num_segments=2,
)


def write_bundle(folder, arch, precision, decoder=False, tokenizer=None):
    """A session needs no tokenizer, and an engine does."""
    if tokenizer is not None:
        (folder / files.TOKENIZER).write_bytes(tokenizer)
        (folder / files.TARGET_TOKENIZER).write_bytes(tokenizer)
    _write_zeros(Encoder, arch, precision, folder, files.ENCODER)
    decoding = None
    if decoder:
        decoder_arch = arch.model_copy(update={"num_segments": 0})
        _write_zeros(Decoder, decoder_arch, precision, folder, files.DECODER)
        decoding = Decoding(architecture=decoder_arch, start_id=0, end_ids=[1], banned_ids=[], precision=precision)

    bias = {}
    for stack in ("encoder", "decoder"):
        bias[f"{stack}.tables"] = np.zeros((1, arch.num_buckets, arch.num_heads), np.float32)
        bias[f"{stack}.lookup"] = np.zeros(2 * arch.max_distance + 1, np.int64)
    safetensors.numpy.save_file(bias, folder / files.BIAS)

    manifest = Manifest(
        format_version=FORMAT_VERSION,
        model=folder.name,
        revision=None,
        precision=precision,
        architecture=arch,
        decoding=decoding,
        tokenization=Tokenization(pad_id=0, unknown_id=None, truncation_side="right"),
        probe=Probe(input_ids=[[5, 1]], means=[[1.0] * arch.d_model], tolerance=0),
        checksums={path.name: files.checksum(path) for path in folder.iterdir()},
    )
    files.write_manifest(folder, manifest)
    return folder


def _write_zeros(stack, arch, precision, folder, names):
    with torch.device("meta"):
        model = stack(arch)
    zero = torch.zeros((), dtype=torch.bfloat16)
    weights = {name: zero.expand(weight.shape) for name, weight in model.state_dict().items()}
    write_stack(model, weights, precision, {}, folder, names)
