"""int8 and 16-bit weights on a CPU: their size, and their error in the encodings and in the attention."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch

from t5serve import Model
from t5serve.bundle.folder import DECODER, ENCODER, Bundle, write_manifest
from t5serve.bundle.options import ExportJob, ExportOptions
from t5serve.errors import SetupError
from t5serve.runtime.kernels.build import BUILDS
from t5serve.runtime.session import check_device
from t5serve_export.__main__ import run as run_export
from t5serve_export.graph.weights import narrow
from t5serve_export.verify import decoder_check
from t5serve_export.verify.bounds import cosines
from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import FLAN_SMALL, T5_SMALL
from tests.support.reference import assert_close, decoder_reference, reference, seq2seq_of
from tests.support.serving import refusal

HARD_TEXTS = [PROSE, "def mean(xs):\n    return sum(xs) / len(xs)  # O(n)", "ΔG° ≈ −7.3 kcal·mol⁻¹ (±2%) → § 4½"]


def stored_types(bundle, graph=ENCODER.graph):
    initializers = onnx.load(bundle / graph, load_external_data=False).graph.initializer
    types = {tensor.data_type for tensor in initializers if tensor.name.endswith(".panels")}
    return {onnx.TensorProto.DataType.Name(number) for number in types}


@pytest.mark.parametrize(
    ("checkpoint", "precision", "stored", "min_cosine", "max_error", "max_attention_error"),
    [
        (T5_SMALL, "int8", "INT8", 0.9995, 0.05, 0.1),
        (T5_SMALL, "bf16", "BFLOAT16", 0.9999, 0.02, 0.05),
        pytest.param(FLAN_SMALL, "int8", "INT8", 0.9995, 0.05, 0.1, marks=pytest.mark.slow),
        pytest.param(FLAN_SMALL, "bf16", "BFLOAT16", 0.9999, 0.02, 0.05, marks=pytest.mark.slow),
        pytest.param(FLAN_SMALL, "fp16", "FLOAT16", 0.99999, 0.003, 0.01, marks=pytest.mark.slow),
    ],
)
def test_real_models_stay_close(bundle_of, checkpoint, precision, stored, min_cosine, max_error, max_attention_error):
    bundle = bundle_of(checkpoint, precision=precision)
    assert stored_types(bundle) == {stored}
    with Model(bundle) as model:
        results = model.encode(HARD_TEXTS, output_attentions=True)
        [alone] = model.encode(HARD_TEXTS[1])
    for result in results:
        expected = reference(checkpoint, result.input_ids)
        assert cosines(result.encoding, expected["encoding"]).mean() >= min_cosine
        assert_close(result.encoding, expected["encoding"], max_error)
        assert_close(result.attentions, expected["attentions"], max_attention_error)
    np.testing.assert_array_equal(alone.encoding, results[1].encoding)


@pytest.mark.parametrize(("precision", "stored"), [("int8", "INT8"), ("bf16", "BFLOAT16"), ("fp16", "FLOAT16")])
def test_both_stacks_follow_the_precision_on_both_kinds_of_kernel(
    bundle_of, tiny_checkpoint, precision, stored, monkeypatch
):
    # Stock operators never round their inputs to bfloat16, so the build that does is not compared with them.
    monkeypatch.delitem(BUILDS, "avx512-bf16")
    bundle = bundle_of(tiny_checkpoint, precision=precision, decoder=True)
    assert stored_types(bundle) == stored_types(bundle, DECODER.graph) == {stored}
    results = []
    for kernels in ("auto", "stock"):
        with Model(bundle, device="cpu", kernels=kernels) as model:
            results += model.decode("the river council", target="a northern museum")
    native, stock = results
    expected = decoder_reference(seq2seq_of(tiny_checkpoint), native.input_ids, native.target_ids)
    assert_close(native.logprobs, expected["logprobs"], 0.1)
    assert_close(native.logprobs, stock.logprobs, 1e-3)


def test_a_decoder_that_fails_its_check_stays_in_fp32(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_check, "MAX_MEAN_ERROR", 1e-7)
    source = ExportOptions(model=str(tiny_checkpoint), precision="bf16", decoder=True)
    run_export(ExportJob(options=source, output=tmp_path / "bundle", replace=False))
    bundle = Bundle.open(tmp_path / "bundle")
    bundle.check_files()
    assert (bundle.manifest.precision, bundle.manifest.decoding.precision) == ("bf16", "fp32")
    assert stored_types(bundle.folder, DECODER.graph) == {"FLOAT"}
    assert not (bundle.folder / DECODER.half_graph).exists()


def test_fp32_stores_in_16_bits_only_what_loses_nothing(bundle_of, tiny_bundle):
    assert stored_types(bundle_of(T5_SMALL)) == {"BFLOAT16"}
    assert stored_types(tiny_bundle) == {"FLOAT"}
    weight = torch.randn(3000, 4, generator=torch.manual_seed(0)).half().float()
    assert narrow(weight, "fp32").dtype == torch.float16
    weight[-1, -1] = 1 + 2**-20
    assert narrow(weight, "fp32").dtype == torch.float32


def test_a_weight_beyond_fp16_is_refused():
    with pytest.raises(SetupError, match="that fp16 cannot hold"):
        narrow(torch.tensor([[1.0, -70_000.0]]), "fp16")


def test_a_device_that_misses_the_reference_vectors_is_refused(tiny_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(tiny_bundle, tmp_path / "bundle"))
    entries = json.loads(bundle.manifest.model_dump_json())
    entries["probe"]["means"][1] = [1.02 * value for value in entries["probe"]["means"][1]]
    write_manifest(bundle.folder, bundle.manifest.model_validate(entries))
    assert "2.0% off its reference vectors" in refusal("serve", bundle.folder, "--port", 0)


def test_int8_is_refused_on_cuda_before_any_export():
    with pytest.raises(SetupError, match="int8 runs only on a CPU"):
        check_device("cuda", "int8")
