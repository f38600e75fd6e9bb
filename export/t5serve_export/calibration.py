"""For int8: run the model on some texts, and measure how large each input channel of each linear layer is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Architecture
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.arrays import Integers
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve.runtime.encoder import EncoderGraph, EncoderInput
from t5serve.runtime.session import read_bias
from t5serve_export.graph.torch_graph import TorchGraph
from t5serve_export.model.blocks import Stack
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from t5serve_export.progress import step
from t5serve_export.verify.samples import PROSE

Weights = Mapping[str, Tensor]
InputSizes = dict[str, Tensor]  # by linear layer, [depth]

MOST_TOKENS = 64  # in one text
RANDOM_LENGTHS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Calibration:
    encoder: InputSizes = field(default_factory=dict)
    decoder: InputSizes = field(default_factory=dict)


def calibrate(bundle: Bundle, encoder_weights: Weights, decoder_weights: Weights) -> Calibration:
    """Measure the inputs of an int8 model's layers. The bundle needs only its tokenizers and its bias."""
    manifest = bundle.manifest
    found = Calibration()
    if manifest.precision != "int8":
        return found
    with step("Calibrating"):
        arch = manifest.architecture
        graph = _measuring(Encoder, arch, encoder_weights, found.encoder)
        sources = [EncoderInput(ids) for ids in _sample_ids(Tokenizer(bundle), arch.max_length)]
        outputs = EncoderGraph(graph, arch, read_bias(bundle, "encoder", arch), tiling=None).run(sources)
        if manifest.decoding is None:
            return found

        arch = manifest.decoding.architecture
        graph = _measuring(Decoder, arch, decoder_weights, found.decoder)
        decoder = DecoderGraph(graph, arch, read_bias(bundle, "decoder", arch), tiling=None)
        steps = []
        for output, target in zip(outputs, _sample_ids(Tokenizer(bundle, target=True), arch.max_length), strict=True):
            cache = decoder.open_cache(len(output["encoding"]), len(target))
            shifted = np.append(manifest.decoding.start_id, target[:-1])
            steps.append(DecoderInput(cache, 0, shifted, output["encoding"], target[:, None]))
        decoder.run(steps)
    return found


def _sample_ids(tokenizer: Tokenizer, max_length: int | None) -> list[Integers]:
    """The sample texts: prose, and random tokens, which stand for code, other scripts or proteins."""
    texts = [tokenizer.ids_of(encoding) for encoding in tokenizer.split(PROSE.split(". "))]
    generator = np.random.default_rng(0)
    for length in RANDOM_LENGTHS:
        texts.append(np.append(generator.integers(tokenizer.vocab_size, size=length), texts[0][-1]))
    num_kept = min(MOST_TOKENS, (max_length or MOST_TOKENS) - 1)
    return [np.append(ids[:-1][:num_kept], ids[-1]) for ids in texts]


def _measuring(kind: type[Encoder | Decoder], arch: Architecture, weights: Weights, sizes: InputSizes) -> TorchGraph:
    """A model whose linear layers note their inputs in `sizes`. It holds one module's weights at a time."""
    with torch.device("meta"):
        model: Stack = kind(arch)
    for name, module in model.named_modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(partial(_read_weights, weights, name))
            module.register_forward_hook(_drop_weights)
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(partial(_note_sizes, sizes, name))
    return TorchGraph(model)


def _read_weights(weights: Weights, module_name: str, module: nn.Module, _inputs: object) -> None:
    for name, _ in list(module.named_parameters()):
        weight = weights[f"{module_name}.{name}"]
        if not isinstance(module, nn.Embedding):  # of a table, only the rows that are looked up are converted
            weight = weight.float()
        setattr(module, name, nn.Parameter(weight, requires_grad=False))


def _drop_weights(module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    module.to("meta")
    return output.float()


def _note_sizes(sizes: InputSizes, name: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
    """Record each channel's size. Every token counts alike, however large, since it gets a scale of its own."""
    sizes[name] = nn.functional.normalize(inputs[0], dim=1).square().mean(dim=0).sqrt()
