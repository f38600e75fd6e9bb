"""int8 and the 16-bit precisions: their error, and the devices that may run them."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from transformers import T5EncoderModel

from t5serve.bundle.folder import GRAPH, Bundle
from t5serve.bundle.source import Source
from t5serve.errors import SetupError
from t5serve.runtime.device import CUDA
from t5serve.runtime.graph import Text, make_inputs
from t5serve.runtime.provider import check_device
from t5serve_export.checkpoint.finding import fetch_checkpoint
from t5serve_export.checkpoint.weights import load_encoder
from t5serve_export.precision.half import halve
from t5serve_export.precision.int8 import quantize_weight
from t5serve_export.verify.check import cosines, verify
from t5serve_export.verify.reference import run_reference
from t5serve_export.verify.samples import PROSE
from t5serve_export.verify.torch_session import TorchSession
from tests.support.checkpoints import FLAN_BASE, FLAN_SMALL, T5_SMALL, prose
from tests.support.reference import assert_close, reference, tokenizer_of
from tests.support.serving import encode, in_process, live, refusal

FLANS = [FLAN_SMALL, pytest.param(FLAN_BASE, marks=pytest.mark.slow)]
HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()


def halved(model, dtype, **options):
    checkpoint = fetch_checkpoint(Source(model=str(model)))
    encoder = load_encoder(checkpoint)
    halve(encoder, dtype, **options)
    return TorchSession(encoder)


def sample(model):
    ids = tokenizer_of(model)(PROSE).input_ids
    return Text(np.array(ids), len(ids)), reference(model, ids)["encoding"]


def is_right(encoding, expected):
    with np.errstate(invalid="ignore"):
        return np.isfinite(encoding).all() and cosines(encoding, expected).mean() >= 0.999


@pytest.mark.parametrize(
    "model", [T5_SMALL, *[pytest.param(m, marks=pytest.mark.slow) for m in (FLAN_SMALL, FLAN_BASE)]]
)
def test_int8_is_close_gives_attention_and_ignores_its_neighbours(bundle_of, model):
    text, expected = sample(model)
    with in_process(bundle_of(model, precision="int8")) as client:
        [alone] = encode(client, text=PROSE, output_attentions=True)
        shared = encode(client, input_ids=[[32000] * len(text.ids), text.ids.tolist()])[1]
        info = client.get("/info").json()
    assert is_right(alone["encoding"], expected)
    assert np.abs(alone["attentions"] - reference(model, text.ids.tolist())["attentions"]).sum(axis=-1).mean() < 0.1
    assert_close(shared["encoding"], alone["encoding"])
    assert info["precision"] == "int8"
    assert 0.99 < info["verification"]["mean_token_cosine"] < 1


def test_int8_weights_cannot_saturate_a_cpu_without_vnni():
    weight = torch.randn(300, 512, generator=torch.manual_seed(0))
    weight[0], weight[1] = 0, 3
    integers, scale = quantize_weight(weight)
    assert 255 * integers.int().unflatten(0, (-1, 2)).sum(dim=1).abs().max() <= 2**15 - 1
    assert ((integers * scale - weight.T).abs() <= scale * 0.5001).all()


@pytest.mark.parametrize("model", FLANS)
def test_fp16_survives_where_a_plain_cast_and_an_fp16_wo_result_overflow(model):
    text, expected = sample(model)
    assert is_right(halved(model, torch.float16).run([text], {})["encoding"], expected)
    assert not is_right(halved(model, torch.float16, headroom=1).run([text], {})["encoding"], expected)

    plain = halved(model, torch.float16)
    for layer in plain.encoder.layers:  # only the residual stream is narrowed
        layer.register_forward_hook(lambda _, __, output: (output[0].half().float(), output[1]))
    assert not is_right(plain.run([text], {})["encoding"], expected)


@pytest.mark.parametrize("model", FLANS)
def test_bf16_is_no_worse_than_transformers_own(model):
    text, expected = sample(model)
    theirs = T5EncoderModel.from_pretrained(model, dtype=torch.bfloat16).requires_grad_(False)
    their_encoding = theirs(torch.tensor(text.ids)[None]).last_hidden_state[0].float().numpy()
    encoding = halved(model, torch.bfloat16).run([text], {})["encoding"]
    assert np.abs(encoding - expected).mean() <= np.abs(their_encoding - expected).mean()


class Gemm(OpRun):
    """As on a GPU: sums in float32, and one rounding. numpy's own 16-bit product takes minutes."""

    def _run(self, a, b, transB=0, **_):
        return ((a.astype(np.float32) @ (b.T if transB else b).astype(np.float32)).astype(a.dtype),)


class MultiHeadAttention(OpRun):
    op_domain = "com.microsoft"

    def _run(self, query, keys, values, _, __, bias, num_heads, scale):
        assert query.dtype == keys.dtype == values.dtype == bias.dtype and keys.shape[2] % 16 == 0
        q, k, v, b = (torch.tensor(array.astype(np.float32)) for array in (query, keys, values, bias))
        q = q.unflatten(2, (num_heads, -1)).transpose(1, 2)
        context = torch.nn.functional.scaled_dot_product_attention(q, k, v, b, scale=float(scale))
        return (context.transpose(1, 2).flatten(2).numpy().astype(query.dtype),)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_exported_16_bit_graph_is_right_under_true_rounding(bundle_of, precision):
    bundle = Bundle.open(bundle_of(FLAN_SMALL, precision=precision))
    assert f"torch with {precision} rounding" in bundle.manifest.verification.method
    text, expected = sample(FLAN_SMALL)
    taps = {"hidden_states.7": np.arange(len(text.ids))}
    inputs = make_inputs(bundle.manifest.architecture, CUDA.tiling, [text, Text(text.ids[:9], 9)], taps)
    graph = ReferenceEvaluator(onnx.load(bundle.folder / GRAPH), new_ops=[Gemm, MultiHeadAttention])
    encoding, states = graph.run(["encoding", *taps], inputs)
    assert is_right(encoding[: len(text.ids)], expected)
    true_peak = np.abs(reference(FLAN_SMALL, text.ids.tolist())["hidden_states"][7]).max()
    assert np.abs(states).max() == pytest.approx(true_peak, rel=0.05)


def test_an_export_below_the_floor_is_refused(bundle_of):
    expected = run_reference(fetch_checkpoint(Source(model=FLAN_SMALL)), tokenizer_of(FLAN_SMALL))
    damaged = halved(FLAN_SMALL, torch.float16)
    damaged.encoder.layers[0].feed_forward.output.headroom = 1
    with pytest.raises(SetupError, match="below the floor"):
        verify(Bundle.open(bundle_of(FLAN_SMALL, precision="fp16")), damaged, expected)


def test_a_device_that_misses_the_reference_vectors_is_refused(tiny_bundle, tmp_path):
    path = shutil.copytree(tiny_bundle, tmp_path / "bundle") / "t5serve.json"
    manifest = json.loads(path.read_text())
    manifest["probe"]["means"][1] = [1.02 * value for value in manifest["probe"]["means"][1]]
    path.write_text(json.dumps(manifest))
    assert "2.0% off its reference vectors" in refusal("serve", path.parent, "--port", 0)


def test_a_precision_that_the_device_cannot_run_is_refused(bundle_of):
    assert "only on CUDA" in refusal("serve", bundle_of(FLAN_SMALL, precision="fp16"), "--device", "cpu", "--port", 0)
    with pytest.raises(SetupError, match="int8 runs only on a CPU"):
        check_device("cuda", "int8")


@pytest.mark.cuda
@pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_on_cuda(bundle_of, precision):
    texts = ["", PROSE[:90], PROSE, PROSE * 10, prose(5)]
    with live(bundle_of(FLAN_SMALL, precision=precision), "--device", "cuda") as server:
        assert server.client.get("/info").json()["provider"] == "CUDAExecutionProvider"
        results = encode(server.client, text=texts, output_attentions=True, layers=[0], heads=[1])
    for result in results:
        expected = reference(FLAN_SMALL, result["input_ids"])
        assert is_right(result["encoding"], expected["encoding"])
        assert_close(result["attentions"], expected["attentions"][:1, 1:2], 1e-4 if precision == "fp32" else 0.05)
        if precision == "fp32":
            assert_close(result["encoding"], expected["encoding"])
