"""For int8: run the model on some texts, and measure how large each input channel of each linear layer is."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Architecture
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.arrays import Integers
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve.runtime.encoder import EncoderGraph, EncoderInput
from t5serve_export.graph.torch_graph import TorchGraph
from t5serve_export.model.blocks import Stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import step
from t5serve_export.streaming import stream_weights
from t5serve_export.verify.samples import PROSE

Weights = Mapping[str, Tensor]
InputSizes = dict[str, Tensor]  # by linear layer, [depth]

MAX_TOKENS = 64  # in one text
RANDOM_LENGTHS = (8, 16, 32, 64)


def calibrate(bundle: Bundle, encoder_weights: Weights, decoder_weights: Weights) -> tuple[InputSizes, InputSizes]:
    """Measure the layers' inputs in an int8 encoder and decoder. The bundle needs only its tokenizers and bias."""
    manifest = bundle.manifest
    encoder_sizes: InputSizes = {}
    decoder_sizes: InputSizes = {}
    if manifest.precision != "int8":
        return encoder_sizes, decoder_sizes
    with step("Calibrating"):
        bias_tables = load_bias_tables(bundle)
        arch = manifest.architecture
        graph = _with_hooks(Encoder, arch, encoder_weights, encoder_sizes)
        sources = [EncoderInput(ids) for ids in _sample_ids(Tokenizer(bundle), arch.max_length)]
        outputs = EncoderGraph(graph, arch, bias_tables.get("encoder"), tiling=None).run(sources)
        if manifest.decoding is None:
            return encoder_sizes, decoder_sizes

        arch = manifest.decoding.architecture
        graph = _with_hooks(Decoder, arch, decoder_weights, decoder_sizes)
        decoder = DecoderGraph(graph, arch, bias_tables.get("decoder"), tiling=None)
        steps = []
        for output, target in zip(outputs, _sample_ids(Tokenizer(bundle, target=True), arch.max_length), strict=True):
            cache = decoder.open_cache(len(output["encoding"]), len(target))
            shifted = np.append(manifest.decoding.start_id, target[:-1])
            steps.append(DecoderInput(cache, 0, shifted, output["encoding"], target[:, None]))
        decoder.run(steps)
    return encoder_sizes, decoder_sizes


def _sample_ids(tokenizer: Tokenizer, max_length: int | None) -> list[Integers]:
    """The sample texts: prose, and random tokens, which stand for code, other scripts or proteins."""
    texts = [tokenizer.ids_of(encoding) for encoding in tokenizer.split(PROSE.split(". "))]
    generator = np.random.default_rng(0)
    for length in RANDOM_LENGTHS:
        texts.append(np.append(generator.integers(tokenizer.vocab_size, size=length), texts[0][-1]))
    num_kept = min(MAX_TOKENS, (max_length or MAX_TOKENS) - 1)
    return [np.append(ids[:-1][:num_kept], ids[-1]) for ids in texts]


def _with_hooks(kind: type[Encoder | Decoder], arch: Architecture, weights: Weights, sizes: InputSizes) -> TorchGraph:
    """A model whose linear layers record the size of their inputs in `sizes`."""
    with torch.device("meta"):
        model: Stack = kind(arch)
    stream_weights(model, weights.__getitem__)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(partial(_record_sizes, sizes, name))
    return TorchGraph(model)


def _record_sizes(sizes: InputSizes, name: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
    """Record each channel's size. Every token counts alike, however large, since it gets a scale of its own."""
    sizes[name] = nn.functional.normalize(inputs[0], dim=1).square().mean(dim=0).sqrt()
