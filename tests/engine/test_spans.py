import numpy as np
import pytest

from tests.support.reference import assert_close
from tests.support.serving import encode, error_of

TEXT = "😀 Hello  world. Unbelievable!"


def test_a_span_pools_the_tokens_that_overlap_it(t5_small):
    spans = [[2, 15], [18, 19], [0, len(TEXT)]]
    [whole] = encode(t5_small.client, text=TEXT)
    first, nothing = encode(t5_small.client, text=[TEXT, "x"], spans=[spans, []], pooling="max", normalize=True)
    assert first.keys().isdisjoint({"encoding", "embedding"})
    assert nothing["span_embeddings"].shape == (0, 512)
    for (start, end), vector in zip(spans, first["span_embeddings"], strict=True):
        expected = whole["encoding"][[a < end and b > start for a, b in whole["offsets"]]].max(axis=0)
        assert_close(vector, expected / np.linalg.norm(expected), 1e-6)


def test_a_span_over_the_whole_text_leaves_out_the_end_token_and_the_pads(t5_small):
    [whole] = encode(t5_small.client, text=TEXT)
    [result] = encode(t5_small.client, text=TEXT, spans=[[0, len(TEXT)]], pad_to=40, padding="masked")
    assert_close(result["span_embeddings"], whole["encoding"][None, :-1].mean(axis=1), 1e-6)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": TEXT, "spans": [[7, 9]]}, "holds no token"),
        ({"text": TEXT, "spans": [[3, 3]]}, "start < end"),
        ({"text": TEXT, "spans": [[-1, 3]]}, "0 <= start"),
        ({"text": TEXT, "spans": [[0, 30]]}, "<= 29"),
        ({"text": TEXT, "spans": [[0, 20]], "truncate": True, "max_length": 5}, "was truncated"),
        ({"text": TEXT, "spans": [0, 5]}, "spans[0]"),
        ({"text": TEXT, "spans": [[[0, 5]]]}, "shaped like text"),
        ({"text": [TEXT], "spans": [[0, 5]]}, "shaped like text"),
        ({"text": [TEXT, TEXT], "spans": [[[0, 5]]]}, "shaped like text"),
        ({"text": TEXT, "spans": [[0, 5]] * 5000}, "limit is 4096"),
        ({"input_ids": [5], "spans": [[0, 1]]}, "need text"),
    ],
)
def test_a_bad_span_is_explained(t5_small, fields, cause):
    error = error_of(t5_small.client.post("/encode", json=fields), 422)
    assert error["param"] == "spans"
    assert cause in error["message"]
