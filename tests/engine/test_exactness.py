"""Every output against transformers, on a seeded model and on the real ones."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import FLAN_BASE, FLAN_SMALL, T5_SMALL, prose
from tests.support.reference import assert_close, assert_close_by_row, model_of, reference, tokenizer_of
from tests.support.serving import encode, in_process

EVERYTHING = {
    "output_attentions": True,
    "output_position_bias": True,
    "output_qkv": True,
    "output_hidden_states": True,
}


@pytest.fixture(scope="module", params=["tiny", T5_SMALL, FLAN_SMALL, pytest.param(FLAN_BASE, marks=pytest.mark.slow)])
def model(request, bundle_of, tiny_checkpoint):
    checkpoint = tiny_checkpoint if request.param == "tiny" else request.param
    with in_process(bundle_of(checkpoint), max_response_bytes=2**31) as client:
        yield checkpoint, client


def ids_of(checkpoint, length):
    return tokenizer_of(checkpoint)(PROSE * 40, truncation=True, max_length=length).input_ids


def random_head_mask(checkpoint, seed):
    config, rng = model_of(checkpoint).config, random.Random(seed)
    return [rng.choices([0, 0.5, 1, 1, 1], k=config.num_heads) for _ in range(config.num_layers)]


def assert_matches(result, expected):
    assert_close(result["encoding"], expected["encoding"])
    assert_close(result["attentions"], expected["attentions"])
    np.testing.assert_array_equal(result["position_bias"], expected["position_bias"], strict=True)
    for name in ("hidden_states", "queries", "keys", "values"):
        assert_close_by_row(result[name], expected[name])


@pytest.mark.parametrize("length", [1, 2, 15, 129, 300, 513])
def test_every_output_matches(model, length):
    checkpoint, client = model
    ids = ids_of(checkpoint, length)
    assert_matches(encode(client, input_ids=ids, **EVERYTHING)[0], reference(checkpoint, ids))


@pytest.mark.parametrize("model", ["tiny", T5_SMALL, pytest.param(FLAN_SMALL, marks=pytest.mark.slow)], indirect=True)
def test_the_longest_default_text_matches(model):
    checkpoint, client = model
    [result] = encode(
        client,
        text=PROSE * 40,
        truncate=True,
        output_attentions=True,
        output_position_bias=True,
        layers=[-1],
    )
    expected = reference(checkpoint, ids_of(checkpoint, 2048))
    assert_close(result["encoding"], expected["encoding"])
    assert_close(result["attentions"], expected["attentions"][-1:])
    np.testing.assert_array_equal(result["position_bias"], expected["position_bias"])


def test_head_mask_matches(model):
    checkpoint, client = model
    ids, head_mask = ids_of(checkpoint, 40), random_head_mask(checkpoint, 1)
    [result] = encode(client, input_ids=ids, head_mask=head_mask, **EVERYTHING)
    assert_matches(result, reference(checkpoint, ids, head_mask))
    assert np.abs(result["encoding"] - reference(checkpoint, ids)["encoding"]).max() > 0.01


def test_a_text_does_not_depend_on_its_batch(model):
    _, client = model
    texts = [prose(length, seed) for seed, length in enumerate([7, 0, 90, 3, 60, 11, 75, 400, 1])]
    for text, together in zip(texts, encode(client, text=texts, output_attentions=True), strict=True):
        [alone] = encode(client, text=text, output_attentions=True)
        assert_close(together["encoding"], alone["encoding"])
        assert_close(together["attentions"], alone["attentions"])


def test_a_request_does_not_depend_on_concurrent_ones(model):
    checkpoint, client = model
    options = [
        {},
        {"pooling": "mean"},
        {"output_attentions": True, "layers": [1], "heads": [2, 0]},
        {"head_mask": random_head_mask(checkpoint, 2)},
        {"head_mask": random_head_mask(checkpoint, 3), "output_attentions": True},
        {"output_qkv": True, "layers": [0]},
    ]
    requests = [{"text": prose(3 + seed % 5, seed), **options[seed % len(options)]} for seed in range(36)]
    with ThreadPoolExecutor(18) as pool:
        concurrent = list(pool.map(lambda fields: encode(client, **fields)[0], requests))
    for fields, result in zip(requests, concurrent, strict=True):
        [alone] = encode(client, **fields)
        assert result.keys() == alone.keys()
        for name, value in alone.items():
            if isinstance(value, np.ndarray):
                assert_close(result[name], value)
            else:
                assert result[name] == value
