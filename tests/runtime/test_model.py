"""The torch model that people read, and the graph that is traced from it, both give transformers' numbers."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnxruntime import OrtValue

from t5serve.bundle.folder import DECODER, ENCODER, Bundle
from t5serve.bundle.options import ExportOptions
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.cpu import Cpu, native_tuning
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve.runtime.edits import SiteEdit
from t5serve.runtime.encoder import EncoderGraph, EncoderInput
from t5serve.runtime.graph import Graph
from t5serve.runtime.layout import Tiling
from t5serve.runtime.options import DeviceOptions
from t5serve_export.checkpoint.loader import fetch_checkpoint
from t5serve_export.checkpoint.weights import stack_weights
from t5serve_export.graph.torch_graph import TorchGraph
from t5serve_export.model.decoder import Decoder
from t5serve_export.model.encoder import Encoder
from tests.support.hooks import encoded
from tests.support.reference import assert_close, decoder_reference, model_of, reference, seq2seq_of

# How a stack is run, and the tiling that it needs.
WAYS = [
    ("torch", None),
    ("auto", None),
    ("stock", Tiling(max_untiled=64, tile_size=64, key_multiple=1)),
    ("stock", Tiling(max_untiled=4, tile_size=5, key_multiple=8)),
]


class PoisonedCaches(TorchGraph):
    """A row that is read before it is written spoils the result."""

    def allocate(self, num_rows, width):
        return OrtValue.ortvalue_from_numpy(np.full((num_rows, width), np.nan, np.float32))


@pytest.fixture(scope="module")
def open_stack(bundle_of, tiny_checkpoint):
    bundle = Bundle.open(bundle_of(tiny_checkpoint, decoder=True))
    checkpoint = fetch_checkpoint(ExportOptions(model=str(tiny_checkpoint), decoder=True))
    stacks = {
        "encoder": (Encoder, EncoderGraph, ENCODER, bundle.manifest.architecture),
        "decoder": (Decoder, DecoderGraph, DECODER, bundle.manifest.decoding.architecture),
    }

    def open_stack(stack, way, tiling):
        model_class, runner_class, files, arch = stacks[stack]
        if way == "torch":
            model = model_class(arch)
            model.load_state_dict(stack_weights(checkpoint, stack))
            graph = PoisonedCaches(model)
        else:
            graph = Graph(bundle, files, "fp32", Cpu(DeviceOptions(kernels=way)))
        return runner_class(graph, arch, load_bias_tables(bundle).get(stack), tiling)

    return open_stack


def random_ids(length):
    return np.random.default_rng(length).integers(384, size=length)


@pytest.mark.parametrize(("way", "tiling"), WAYS, ids=str)
@pytest.mark.parametrize("lengths", [[1], [9, 4, 17], [150, 32]], ids=str)
def test_the_encoder(open_stack, tiny_checkpoint, way, tiling, lengths):
    texts = [EncoderInput(random_ids(n), {"encoding", "hidden_states.1"}, slice(n // 2, n)) for n in lengths]
    for text, result in zip(texts, open_stack("encoder", way, tiling).run(texts), strict=True):
        expected = reference(tiny_checkpoint, text.ids.tolist())
        assert_close(result["encoding"], expected["encoding"])
        assert_close(result["hidden_states.1"], expected["hidden_states"][1])
        assert_close(result["mean"], expected["encoding"][text.mean_rows].mean(axis=0))


@pytest.mark.parametrize(("way", "tiling"), WAYS, ids=str)
def test_the_encoders_sites(open_stack, tiny_checkpoint, way, tiling):
    ids = random_ids(9)
    values = np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32)
    edits = [
        SiteEdit("head_outputs.0", 24, slice(8, 16), None, values[:1, :8], adds=True),
        SiteEdit("hidden_states.1", 32, slice(0, 32), np.array([4, -1]), values[:, :32], adds=False),
        SiteEdit("ffn_activations.1", 48, slice(0, 48), np.array([0]), values[:1], adds=True),
    ]
    stated = [
        {"site": "head", "layer": 0, "head": 1, "add": values[0, :8]},
        {"site": "residual", "layer": 1, "positions": [4, -1], "set": values[:, :32]},
        {"site": "ffn", "layer": 1, "positions": [0], "add": values[0]},
    ]
    texts = [EncoderInput(ids, {"encoding", "ffn_activations.1"}, slice(9), edits=edits[first:]) for first in range(4)]
    for first, result in enumerate(open_stack("encoder", way, tiling).run(texts)):
        expected = encoded(model_of(tiny_checkpoint).encoder, ids.tolist(), stated[first:])
        assert_close(result["encoding"], expected["encoding"])
        assert_close(result["ffn_activations.1"], expected["ffn_activations"][1])


@pytest.mark.parametrize(("way", "tiling"), WAYS, ids=str)
def test_only_the_rows_that_are_read_leave_the_last_layer(open_stack, tiny_checkpoint, monkeypatch, way, tiling):
    encoder = open_stack("encoder", way, tiling)
    run = Mock(wraps=encoder._graph.run)
    monkeypatch.setattr(encoder._graph, "run", run)
    parts = {9: slice(0, 1), 4: slice(3, 4), 17: slice(2, 5)}
    texts = [EncoderInput(random_ids(length), (), rows) for length, rows in parts.items()]
    for text, result in zip(texts, encoder.run(texts), strict=True):
        expected = reference(tiny_checkpoint, text.ids.tolist())["encoding"]
        assert_close(result["mean"], expected[text.mean_rows].mean(axis=0))
    assert run.call_args.args[1]["read_rows"].tolist() == [0, 12, 15, 16, 17]


def score_together(decoder, checkpoint, source_lengths):
    """Sequence i joins at step i, and reads i + 1 tokens in each step."""
    sources = [random_ids(length).tolist() for length in source_lengths]
    target = random_ids(12)
    shifted = np.append(0, target[:-1])
    caches = [decoder.open_cache(len(source), len(target)) for source in sources]
    scores = [[] for _ in sources]
    for step in range(len(target)):
        inputs = {}
        for index, source in enumerate(sources[: step + 1]):
            position = len(scores[index])
            part = slice(position, position + index + 1)
            encoding = reference(checkpoint, source)["encoding"] if position == 0 else None
            if position < len(target):
                inputs[index] = DecoderInput(caches[index], position, shifted[part], encoding, target[part, None])
        for index, output in zip(inputs, decoder.run(list(inputs.values())), strict=True):
            scores[index] += output.scores[:, 0].tolist()
    for source, own in zip(sources, scores, strict=True):
        assert_close(own, decoder_reference(seq2seq_of(checkpoint), source, target.tolist())["logprobs"])
    return caches


@pytest.mark.parametrize(("way", "tiling"), WAYS, ids=str)
def test_the_decoder(open_stack, tiny_checkpoint, way, tiling):
    score_together(open_stack("decoder", way, tiling), tiny_checkpoint, [7, 30, 1, 9, 3, 20])


def test_linear_layers_take_in_the_steps_that_follow_them(tiny_bundle):
    graph = onnx.load(tiny_bundle / ENCODER.graph, load_external_data=False).graph
    assert {node.op_type for node in graph.node}.isdisjoint({"Add", "Mul", "Gelu"})
    assert sum(node.op_type == "Linear" for node in graph.node) == 2 * 5
    assert sum(node.op_type == "RMSNormalization" for node in graph.node) == 1


@pytest.mark.parametrize(("threads", "num_batches", "tokens"), [(1, 1, 768), (2, 2, 768), (8, 2, 1536), (64, 16, 1536)])
def test_the_number_and_size_of_batches_follow_the_cores(threads, num_batches, tokens):
    tuning = native_tuning(threads, None)
    assert (tuning.num_bulk_batches, tuning.max_batch_tokens) == (num_batches, tokens)
