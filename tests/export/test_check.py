"""The export's check fails when a bundle differs from its reference, in each way that it looks for."""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.errors import SetupError
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from t5serve_export.verify.check import check_bundle
from t5serve_export.verify.decoder_check import DecoderAccuracyError
from t5serve_export.verify.reference import run_reference
from tests.export.helpers import open_checkpoint
from tests.support.checkpoints import save_cross_encoder


def reference_of(folder, **options):
    checkpoint = open_checkpoint(folder, **options)
    return run_reference(checkpoint)


def check(folder, reference):
    bundle = Bundle.open(folder)
    return check_bundle(bundle, open_session(bundle, DeviceOptions(device="cpu")), reference)


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return reference_of(tiny_checkpoint)


def changed(reference, field, change):
    """With one field of the short texts changed."""
    return replace(reference, short=replace(reference.short, **{field: change(getattr(reference.short, field))}))


def one_value_off(encodings):
    encodings = encodings.copy()
    encodings[2, 5, 0] += 100
    return encodings


def another_pad(input_ids):
    return [[id_ or 7 for id_ in ids] for ids in input_ids]


@pytest.mark.parametrize(
    ("precision", "field", "change", "cause"),
    [
        ("fp32", "input_ids", another_pad, "other ids"),
        ("fp32", "encodings", lambda x: x * 1.001, "differs from transformers"),
        ("fp32", "attentions", lambda x: x * 1.001, "differs from transformers"),
        ("fp32", "embeddings", lambda x: x * 1.001, "pooled vectors"),
        ("int8", "encodings", lambda x: np.roll(x, 1, axis=-1), "cosine"),
        ("int8", "encodings", lambda x: x * 2, "mean error in a token's encoding"),  # invisible to a cosine
        ("int8", "encodings", one_value_off, "largest error"),
        ("int8", "attentions", lambda x: x[:, ::-1], "attention weights"),
        ("int8", "embeddings", lambda x: x * 1.5, "pooled vectors"),
    ],
)
def test_a_difference_is_caught(bundle_of, tiny_checkpoint, reference, precision, field, change, cause):
    bundle = bundle_of(tiny_checkpoint, precision=precision)
    assert check(bundle, reference).verification.mean_token_cosine > 0.999
    with pytest.raises(SetupError, match=cause):
        check(bundle, changed(reference, field, change))


@pytest.mark.parametrize(
    ("precision", "error", "raised"), [("fp32", 0.002, SetupError), ("int8", 0.2, DecoderAccuracyError)]
)
def test_a_decoders_difference_is_caught(bundle_of, tiny_checkpoint, precision, error, raised):
    reference = reference_of(tiny_checkpoint, decoder=True)
    scored = replace(reference.scored, logprobs=reference.scored.logprobs + error)
    with pytest.raises(raised, match="log-probabilities"):
        check(bundle_of(tiny_checkpoint, decoder=True, precision=precision), replace(reference, scored=scored))


def test_a_cross_encoders_difference_is_caught(bundle_of, tmp_path):
    reference = reference_of(save_cross_encoder(tmp_path))
    with pytest.raises(SetupError, match="logits differ"):
        check(bundle_of(tmp_path), replace(reference, logits=reference.logits + 0.01))


def test_the_reference_holds_one_weight_at_a_time(tiny_checkpoint):
    checkpoint = open_checkpoint(tiny_checkpoint, decoder=True)
    storages = weakref.WeakSet()
    counts = []

    def read(tensor):
        weight = tensor.read()
        storages.add(weight.untyped_storage())
        counts.append(len(storages))
        return weight

    tensors = {name: replace(tensor, read=partial(read, tensor)) for name, tensor in checkpoint.tensors.items()}
    run_reference(replace(checkpoint, tensors=tensors))
    assert len(counts) > len(tensors)
    assert max(counts) == 1
