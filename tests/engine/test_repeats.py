"""Equal inputs of one request are encoded once, and each still gets a result of its own."""

import numpy as np
import pytest

from t5serve.engine.requests import EncodeRequest
from t5serve_client.results import tensors_of
from tests.support.checkpoints import prose
from tests.support.reference import assert_close
from tests.support.serving import engine_of

A, B = "the cat sat", "a museum"
ALL_HEADS, SOME_HEADS = [[1, 1, 1]] * 2, [[1, 0, 1]] * 2


@pytest.fixture(scope="module")
def engine(tiny_bundle):
    with engine_of(tiny_bundle) as engine:
        yield engine


def count_encoded(engine, **fields):
    def total():
        return engine.metrics.registry.get_sample_value("t5serve_batch_size_sum")

    before = total()
    engine.run(EncodeRequest(**fields))
    return total() - before


@pytest.mark.parametrize(
    "options",
    [{}, {"pooling": "mean", "output_attentions": True}, {"pad_to": 40, "padding": "masked"}, {"window": 8}],
    ids=str,
)
def test_a_repeat_costs_no_pass_and_shares_no_memory(engine, options):
    texts = [A, prose(4), A, A, prose(4)]
    assert count_encoded(engine, text=texts, **options) == count_encoded(engine, text=texts[:2], **options)

    results = engine.run(EncodeRequest(text=texts, **options))
    for text, result in zip(texts, results, strict=True):
        [alone] = engine.run(EncodeRequest(text=text, **options))
        assert result.tokens == alone.tokens
        for name, tensor in tensors_of(alone).items():
            assert_close(getattr(result, name), tensor, 1e-5)
    for name, tensor in tensors_of(results[0]).items():
        assert not np.shares_memory(tensor, getattr(results[2], name))


@pytest.mark.parametrize(
    "fields",
    [
        {"text": [A, A], "head_mask": [ALL_HEADS, SOME_HEADS]},
        {"text": [A, A], "spans": [[[0, 3]], [[4, 7]]]},
        {"text": [A, A], "edits": [{"site": "residual", "layer": 0, "input": 1, "add": [1] * 32}]},
        {"input_ids": [[5, 6, 1]] * 2, "attention_mask": [[1, 1, 1], [1, 0, 1]]},
    ],
    ids=["head_mask", "spans", "edits", "attention_mask"],
)
def test_equal_texts_with_different_options_are_no_repeats(engine, fields):
    first, second = map(tensors_of, engine.run(EncodeRequest(**fields)))
    assert all(np.abs(first[name] - second[name]).max() > 0.01 for name in first)


def test_nothing_is_kept_from_one_request_to_the_next(engine):
    engine.run(EncodeRequest(text=[A, B]))
    assert count_encoded(engine, text=[A, B]) == 2
