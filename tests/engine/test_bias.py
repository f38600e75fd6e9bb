import numpy as np
import pytest
import torch
from transformers import T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5Attention

from t5serve.runtime.bias import BiasTables
from t5serve_export.model.buckets import bucket_lookup
from tests.support.serving import BINARY, error_of, unpack

# The buckets of the relative positions -14 to 14.
DIAGONALS = [*[9] * 3, *[8] * 4, *range(7, -1, -1), *range(17, 24), *[24] * 4, *[25] * 3]


def test_the_tables_for_15_tokens(t5_small):
    reply = t5_small.client.get("/bias?query_length=15").json()
    assert reply["relative_positions"] == [[key - query for key in range(15)] for query in range(15)]
    assert reply["buckets"] == [DIAGONALS[14 - query : 29 - query] for query in range(15)]
    assert np.shape(reply["position_bias"]) == (1, 8, 15, 15)
    assert (reply["num_buckets"], reply["max_distance"], reply["bidirectional"]) == (32, 128, True)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(
    ("num_buckets", "max_distance"),
    [(32, 128), (32, 256), (64, 128), (8, 20), (16, 1000), (128, 4096), (30, 77)],
)
def test_buckets_equal_transformers_at_every_distance(num_buckets, max_distance, bidirectional):
    lookup = bucket_lookup(num_buckets, max_distance, bidirectional=bidirectional).int().numpy()
    bias = BiasTables(np.zeros((1, num_buckets, 1), np.float32), lookup)
    ours = bias.buckets(np.arange(-20_000, 20_001))
    theirs = T5Attention._relative_position_bucket(
        torch.arange(-20_000, 20_001), bidirectional, num_buckets, max_distance
    )
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_both_stacks_equal_transformers(tiny, tiny_checkpoint, stack):
    model = T5ForConditionalGeneration.from_pretrained(tiny_checkpoint).requires_grad_(False)
    attention = getattr(model, stack).block[0].layer[0].SelfAttention
    reply, tensors = unpack(tiny.get(f"/bias?query_length=170&key_length=200&stack={stack}", headers=BINARY))
    np.testing.assert_array_equal(tensors["position_bias"], attention.compute_bias(170, 200))
    np.testing.assert_array_equal(tensors["table"][0], attention.relative_attention_bias.weight)
    assert reply["bidirectional"] == (stack == "encoder")

    assert [found["bucket"] for found in reply["ranges"]] == np.unique(tensors["buckets"]).tolist()
    for found in reply["ranges"]:
        positions = tensors["relative_positions"][tensors["buckets"] == found["bucket"]]
        assert positions.min() == (-169 if found["min"] is None else found["min"])
        assert positions.max() == (199 if found["max"] is None else found["max"])


def test_without_a_length_there_are_only_ranges_and_the_table(tiny):
    assert tiny.get("/bias").json().keys() == {
        "num_buckets",
        "max_distance",
        "bidirectional",
        "ranges",
        "table",
    }


@pytest.mark.parametrize("heads", ["heads=-1&heads=0", "heads=2,0", "heads=2,%200"])
def test_heads_are_selected_in_order(tiny, heads):
    everything = np.array(tiny.get("/bias?query_length=4").json()["position_bias"])
    assert tiny.get(f"/bias?query_length=4&{heads}").json()["position_bias"] == everything[:, [2, 0]].tolist()


@pytest.mark.parametrize(
    ("query", "code", "cause"),
    [
        ("query_length=0", "invalid_value", "query_length"),
        ("query_length=ten", "invalid_value", "'ten'"),
        ("key_length=3", "invalid_value", "needs query_length"),
        ("length=3", "invalid_value", "Did you mean"),
        ("stack=both", "invalid_value", "'encoder' or 'decoder'"),
        ("heads=3", "invalid_value", "has 3"),
        ("query_length=1000000000", "response_too_large", "Lower query_length"),
        (f"query_length=1&key_length={10**18}", "response_too_large", "Lower query_length"),
        pytest.param(f"query_length={10**4000}", "invalid_value", "less than", id="4000 digits"),
        pytest.param(f"heads={10**4000}", "invalid_value", "has 3", id="4000 digits in an index"),
    ],
)
def test_a_bad_query_is_explained(tiny, query, code, cause):
    error = error_of(tiny.get(f"/bias?{query}"), 422)
    assert error["code"] == code
    assert cause in error["message"]
