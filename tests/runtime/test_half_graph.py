"""The 16-bit graphs that a GPU runs, under true rounding. onnxruntime's CPU provider would compute them in float32."""

import numpy as np
import onnx
import onnx.inliner
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from transformers import T5ForConditionalGeneration

from t5serve.bundle.folder import DECODER, ENCODER, Bundle
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.cuda import TILING
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve.runtime.edits import SiteEdit
from t5serve.runtime.encoder import EncoderGraph, EncoderInput
from t5serve.runtime.packing import cache_input, cache_output
from t5serve_export.graph import functions
from t5serve_export.graph.weights import HALF_TYPES, ONNX_TYPES
from tests.support.checkpoints import FLAN_SMALL, save_t5
from tests.support.hooks import encoded
from tests.support.reference import reference, seq2seq_of, tokenizer_of

SOURCE = (
    "Translate to German: The ferry leaves the harbour at seven, unless the fog is too thick. "
    "Passengers with bicycles board first, and pay two euros more."
)
TARGET = "Die Fähre verlässt den Hafen um sieben Uhr."


def wide(array):
    return torch.from_numpy(array.astype(np.float32))


class Gemm(OpRun):
    """As on a GPU: sums in float32, and one rounding."""

    def _run(self, a, b, c=None, alpha=1.0, beta=1.0, **_):
        assert a.dtype == b.dtype
        product = float(alpha) * (wide(a) @ wide(b))
        if c is not None:
            product += float(beta) * wide(c)
        return (product.numpy().astype(a.dtype),)


class Gelu(OpRun):
    def _run(self, x, approximate="none"):
        return (torch.nn.functional.gelu(wide(x), approximate=approximate).numpy().astype(x.dtype),)


class SkipSimplifiedLayerNormalization(OpRun):
    op_domain = "com.microsoft"

    def _run(self, update, stream, weight, epsilon=None):
        assert update.dtype == stream.dtype == np.float32
        total = update + stream
        normed = torch.rms_norm(wide(total), weight.shape, wide(weight), float(epsilon)).numpy()
        return normed, np.empty(0), np.empty(0), total


class Attention(OpRun):
    """As the fused kernel: scores in float32, and weights rounded before they meet the values."""

    def _run(self, queries, keys, values, bias, _=None, __=None, num_keys=None, q_num_heads=None, scale=None, **___):
        assert queries.dtype == keys.dtype == values.dtype == bias.dtype
        q, k, v = (wide(rows).unflatten(2, (int(q_num_heads), -1)).transpose(1, 2) for rows in (queries, keys, values))
        scores = float(scale) * q @ k.mT + wide(bias)
        if num_keys is not None:
            is_pad = torch.arange(keys.shape[1]) >= torch.from_numpy(num_keys)[:, None, None, None]
            scores = scores.masked_fill(is_pad, -torch.inf)
        weights = scores.softmax(dim=3).numpy().astype(queries.dtype)
        return ((wide(weights) @ v).transpose(1, 2).flatten(2).numpy().astype(queries.dtype),)


def evaluator_of(model):
    operators = [Gemm, Gelu, SkipSimplifiedLayerNormalization, Attention]
    return ReferenceEvaluator(onnx.inliner.inline_local_functions(model), new_ops=operators)


def onnx_type(precision):
    return ONNX_TYPES[HALF_TYPES[precision]]


class RoundingGraph:
    """Stands in for the runtime's `Graph`."""

    def __init__(self, model, precision):
        self._evaluator = evaluator_of(model)
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx_type(precision))

    def allocate(self, num_rows, width):
        return np.full((min(num_rows, 256), width), np.nan, self._dtype)  # a GPU's memory is not cleared either

    def run(self, outputs, inputs, caches=None):
        caches = caches or {}
        names = [*outputs, *map(cache_output, caches)]
        fed = inputs | {cache_input(name): cache for name, cache in caches.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            results = dict(zip(names, self._evaluator.run(names, fed), strict=True))
        for name, cache in caches.items():
            cache[:] = results[cache_output(name)]
        return results


def encode_source(bundle, model):
    """Beside a shorter text, so that the batch is padded."""
    arch = bundle.manifest.architecture
    graph = RoundingGraph(model, bundle.manifest.precision)
    encoder = EncoderGraph(graph, arch, load_bias_tables(bundle).get("encoder"), TILING)
    ids = np.array(tokenizer_of(FLAN_SMALL)(SOURCE).input_ids)
    taps = ["encoding", "queries.7", "keys.7", "hidden_states.7"]
    outputs = encoder.run([EncoderInput(ids[:9]), EncoderInput(ids, taps)])
    return outputs[1], reference(FLAN_SMALL, ids.tolist())


def open_flan(bundle_of, precision, files):
    bundle = Bundle.open(bundle_of(FLAN_SMALL, precision=precision, decoder=True))
    return bundle, onnx.load(bundle.folder / files.half_graph)


@pytest.mark.parametrize(
    ("precision", "max_error", "min_cosine", "max_moved"),
    [("fp16", 2e-3, 0.999998, 1e-3), ("bf16", 0.01, 0.9998, 0.01)],
)
def test_the_encoder_matches_transformers(bundle_of, precision, max_error, min_cosine, max_moved):
    ours, theirs = encode_source(*open_flan(bundle_of, precision, ENCODER))
    queries, keys = (wide(ours[tap]).unflatten(1, (-1, 64)).transpose(0, 1) for tap in ("queries.7", "keys.7"))
    attention = (queries @ keys.mT + wide(theirs["position_bias"][0])).softmax(dim=2).numpy()

    error = np.abs(ours["encoding"] - theirs["encoding"]).max()
    cosine = torch.cosine_similarity(wide(ours["encoding"]).double(), wide(theirs["encoding"]).double()).min()
    moved = np.abs(attention - theirs["attentions"][7]).sum(axis=2).mean() / 2
    assert error <= max_error
    assert cosine >= min_cosine
    assert moved <= max_moved
    true_peak = np.abs(theirs["hidden_states"][7]).max()
    assert np.abs(ours["hidden_states.7"]).max() == pytest.approx(true_peak, rel=0.05)


def test_without_headroom_fp16_overflows(bundle_of, monkeypatch):
    bundle, model = open_flan(bundle_of, "fp16", ENCODER)
    monkeypatch.setattr(functions.linear, "HEADROOM", 1)
    for function in model.functions:
        if function.name == "Linear":
            flags = ("gate", "residual", "norm", "shrinks")
            options = {flag: flag in function.overload.split("_") for flag in flags}
            activation = "gelu_tanh" if "gelu_tanh" in function.overload else None
            linear = functions.Linear(activation=activation, fills_panels="fills" in function.overload, **options)
            function.CopyFrom(linear.define(onnx.TensorProto.FLOAT16))

    ours, _ = encode_source(bundle, model)

    assert not np.isfinite(ours["encoding"]).all()


@pytest.mark.parametrize(("precision", "max_error"), [("fp16", 0.01), ("bf16", 0.1)])
def test_the_decoder_matches_transformers(bundle_of, precision, max_error):
    bundle, model = open_flan(bundle_of, precision, DECODER)
    arch = bundle.manifest.decoding.architecture
    decoder = DecoderGraph(RoundingGraph(model, precision), arch, load_bias_tables(bundle).get("decoder"), TILING)
    source, target = (torch.tensor([ids]) for ids in tokenizer_of(FLAN_SMALL)([SOURCE, TARGET]).input_ids)
    theirs = seq2seq_of(FLAN_SMALL)(source, labels=target)
    expected = theirs.logits[0].log_softmax(dim=1).gather(1, target.T).numpy()
    encoding = theirs.encoder_last_hidden_state[0].numpy()
    ids = target[0].numpy()
    shifted = np.append(0, ids[:-1])

    cache = decoder.open_cache(len(encoding), len(ids))
    [most] = decoder.run([DecoderInput(cache, 0, shifted[:-1], encoding, ids[:-1, None])])
    [last] = decoder.run([DecoderInput(cache, len(ids) - 1, shifted[-1:], None, ids[-1:, None])])

    error = np.abs(np.concatenate([most.scores, last.scores]) - expected).max()
    assert error <= max_error


def test_a_gated_product_beyond_fp16_survives(bundle_of, tmp_path):
    checkpoint = save_t5(tmp_path, feed_forward_proj="gated-gelu")
    model = T5ForConditionalGeneration.from_pretrained(checkpoint).requires_grad_(False)
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wi_0.weight *= 300
    feed_forward.wi_1.weight *= 300
    model.save_pretrained(checkpoint)
    products = []
    feed_forward.wo.register_forward_pre_hook(lambda _, inputs: products.append(inputs[0]))
    ids = np.arange(3, 23)
    expected = model.eval().encoder(torch.from_numpy(ids)[None]).last_hidden_state[0].numpy()

    bundle = Bundle.open(bundle_of(checkpoint, precision="fp16"))
    arch = bundle.manifest.architecture
    graph = RoundingGraph(onnx.load(bundle.folder / ENCODER.half_graph), "fp16")
    [ours] = EncoderGraph(graph, arch, load_bias_tables(bundle).get("encoder"), TILING).run([EncoderInput(ids)])

    assert products[0].abs().max() > 2 * 65504
    assert np.abs(ours["encoding"] - expected).max() <= 0.02


@pytest.mark.parametrize(("precision", "max_error"), [("fp16", 0.02), ("bf16", 0.15)])
def test_sites_are_read_and_edited_at_their_true_scale(bundle_of, tiny_checkpoint, precision, max_error):
    bundle = Bundle.open(bundle_of(tiny_checkpoint, precision=precision))
    arch = bundle.manifest.architecture
    graph = RoundingGraph(onnx.load(bundle.folder / ENCODER.half_graph), precision)
    ids = np.arange(3, 23)
    values = np.random.default_rng(0).normal(size=(1, 48)).astype(np.float32)
    edits = [
        SiteEdit("ffn_activations.0", 48, slice(0, 48), None, values, adds=True),
        SiteEdit("hidden_states.1", 32, slice(0, 32), np.array([4]), values[:, :32], adds=False),
        SiteEdit("head_outputs.1", 24, slice(8, 16), None, values[:, :8], adds=False),
    ]
    stated = [
        {"site": "ffn", "layer": 0, "add": values[0]},
        {"site": "residual", "layer": 1, "positions": [4], "set": values[0, :32]},
        {"site": "head", "layer": 1, "head": 1, "set": values[0, :8]},
    ]
    text = EncoderInput(ids, ["encoding", "ffn_activations.0"], edits=edits)

    [ours] = EncoderGraph(graph, arch, load_bias_tables(bundle).get("encoder"), TILING).run([text])

    theirs = encoded(seq2seq_of(tiny_checkpoint).encoder, ids.tolist(), stated)
    assert np.abs(ours["encoding"] - theirs["encoding"]).max() <= max_error
    assert np.abs(ours["ffn_activations.0"] - theirs["ffn_activations"][0]).max() <= max_error
