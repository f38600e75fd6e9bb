"""A model that is wide enough multiplies a basis of its pads, and the export proves that on its own weights."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

from t5serve.bundle.folder import ENCODER, Bundle
from t5serve.bundle.options import ExportJob, ExportOptions
from t5serve.engine.requests import EncodeRequest
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from t5serve_export.__main__ import run as run_export
from t5serve_export.graph import pad_basis
from tests.support import checkpoints
from tests.support.hooks import encoded
from tests.support.reference import assert_close, model_of
from tests.support.serving import engine_of

PROMPT = [5, 17, 40, 9, 33, 12, 1] + [0] * 505


def count_layers_with_basis(folder):
    graph = onnx.load(folder / ENCODER.graph, load_external_data=False).graph
    return sum(pad_basis.PAD_RANGES in node.input for node in graph.node)


def export_as_if_wide(model, output, **tolerances):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pad_basis, "MIN_RATIO", 0)
        patch.setattr(pad_basis, "TOLERANCES", pad_basis.TOLERANCES | tolerances)
        run_export(ExportJob(options=ExportOptions(model=str(model)), output=output, replace=True))
    return output


@pytest.fixture(scope="module")
def as_if_wide(tiny_checkpoint, tmp_path_factory):
    return export_as_if_wide(tiny_checkpoint, tmp_path_factory.mktemp("as-if-wide") / "bundle")


def test_only_wide_layers_take_a_basis(bundle_of, tiny_bundle, tmp_path):
    sizes = {"d_model": 1024, "d_ff": 2816, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1}
    checkpoint = checkpoints.save_t5(tmp_path / "wide", **sizes)
    bundle = bundle_of(checkpoint)
    assert (count_layers_with_basis(tiny_bundle), count_layers_with_basis(bundle)) == (0, 2)

    encoder = open_session(Bundle.open(bundle), DeviceOptions(device="cpu")).encoder
    texts = [EncoderInput(np.array(PROMPT)), EncoderInput(np.array(PROMPT), pad_basis=False)]
    by_basis, plain = (output["encoding"] for output in encoder.run(texts))
    assert not np.array_equal(by_basis, plain)
    assert_close(by_basis, model_of(checkpoint)(torch.tensor([PROMPT])).last_hidden_state[0].detach())


@pytest.mark.parametrize(("num_pads", "takes_a_basis"), [(46, False), (47, False), (48, True)])
def test_only_a_long_run_of_equal_ids_takes_a_basis(as_if_wide, monkeypatch, num_pads, takes_a_basis):
    encoder = open_session(Bundle.open(as_if_wide), DeviceOptions(device="cpu")).encoder
    run = Mock(wraps=encoder._graph.run)
    monkeypatch.setattr(encoder._graph, "run", run)
    encoder.run([EncoderInput(np.array([5, 0, 17] + [0] * num_pads))])
    _, inputs = run.call_args.args
    assert ("pad_ranges" in inputs) == takes_a_basis


def test_a_result_does_not_depend_on_its_batch(as_if_wide):
    encoder = open_session(Bundle.open(as_if_wide), DeviceOptions(device="cpu")).encoder
    texts = [
        EncoderInput(np.array(PROMPT), (), mean_rows=slice(None)),
        EncoderInput(np.arange(1, 60), (), mean_rows=slice(0, 1)),
        EncoderInput(np.array(PROMPT[2:300]), (), mean_rows=slice(5)),
    ]
    for text, together in zip(texts, encoder.run(texts), strict=True):
        assert_close(together["mean"], encoder.run([text])[0]["mean"], 1e-6)


def test_edits_and_taps_of_pads_stay_right(as_if_wide, tiny_checkpoint):
    generator = np.random.default_rng(0)
    edits = [
        {"site": "residual", "layer": 1, "positions": [300], "set": generator.normal(size=32).tolist(), "input": 1},
        {"site": "ffn", "layer": 1, "positions": [-1, 9], "add": generator.normal(size=48).tolist()},
    ]
    with engine_of(as_if_wide) as engine:
        results = engine.run(EncodeRequest(input_ids=[PROMPT] * 2, edits=edits, output_ffn=True, layers=[1]))
    for result, own_edits in zip(results, [edits[1:], edits], strict=True):
        expected = encoded(model_of(tiny_checkpoint).encoder, PROMPT, own_edits)
        assert_close(result.encoding, expected["encoding"])
        assert_close(result.ffn_activations[0], expected["ffn_activations"][1])


def test_a_changed_bias_stays_right(as_if_wide, tiny_bundle):
    bias = np.random.default_rng(0).normal(0, 2, (3, 601)).tolist()
    request = EncodeRequest(input_ids=PROMPT, bias_override=bias, bias_scale=1.5, head_mask=[[1, 0, 0.5]] * 2)
    with engine_of(as_if_wide) as wide, engine_of(tiny_bundle) as plain:
        assert_close(wide.run(request)[0].encoding, plain.run(request)[0].encoding)


@pytest.mark.parametrize("is_migration", [False, True])
def test_a_basis_that_costs_accuracy_is_taken_out(as_if_wide, tiny_checkpoint, tmp_path, request, is_migration):
    model = request.config.rootpath / "tests/compatibility/format-3/t5" if is_migration else tiny_checkpoint
    rough = export_as_if_wide(model, tmp_path / "rough", fp32=0.02)
    assert (count_layers_with_basis(as_if_wide), count_layers_with_basis(rough)) == (2 * 5, 0)
    Bundle.open(rough).check_files()
