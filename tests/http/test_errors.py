"""Bad requests get a clear error in the one shape."""

import pytest

from tests.support.checkpoints import prose
from tests.support.serving import BINARY, error_of, in_process


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({}, "text", "either text or input_ids"),
        ({"text": "a", "input_ids": [1]}, "text", "either text or input_ids"),
        ({"texts": "a"}, "texts", "Did you mean text?"),
        ({"text": []}, "text", "at least 1 item"),
        ({"text": ["a", 5]}, "text", "Input 1 of text is 5"),
        ({"text": "a", "pooling": "avg"}, "pooling", "'mean'"),
        ({"text": "a", "normalize": True}, "normalize", "pooled"),
        ({"text": "a", "truncate": "yes"}, "truncate", "boolean"),
        ({"text": "a", "max_length": 2049}, "max_length", "2048"),
        ({"text": "a", "max_length": 9.5}, "max_length", "integer"),
        ({"text": "a", "max_length": 1e308}, "max_length", "2048"),
        ({"text": "a", "layers": [2]}, "layers", "-2 to 1"),
        ({"text": "a", "heads": [0] * 10**6}, "heads", "at most 1024"),
        ({"text": "a", "output_hidden_states": [3]}, "output_hidden_states", "-3 to 2"),
        ({"text": "a", "head_mask": [[1, 1, 1]]}, "head_mask", "2 rows of 3"),
        ({"text": "a", "head_mask": [[1, 1, 1], [1, 1]]}, "head_mask", "a row of 2"),
        ({"text": "a", "dtype": "float16"}, "dtype", "binary form"),
        ({"input_ids": [[1], [384]]}, "input_ids", "Input 1 has the id 384"),
        ({"input_ids": [-1]}, "input_ids", "the id -1"),
        ({"input_ids": [[1], []]}, "input_ids", "Input 1 of input_ids"),
    ],
)
def test_a_bad_value_is_named(tiny, fields, param, cause):
    error = error_of(tiny.post("/encode", json=fields), 422)
    assert (error["code"], error["param"]) == ("invalid_value", param)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b"Hello", "text/plain"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        (rb'{"text": "\ud800"}', "surrogate"),
        (b'{"text": "a", "head_mask": [[NaN]]}', "not JSON"),
        (b"[" * 100_000, "not JSON"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_unreadable_body_is_a_400(tiny, body, cause):
    assert cause in error_of(tiny.post("/encode", content=body), 400)["message"]


@pytest.fixture(scope="module")
def strict(tiny_bundle):
    limits = {"max_length": 40, "max_inputs": 3, "max_text_bytes": 500, "max_body_bytes": 2000}
    with in_process(tiny_bundle, **limits, max_response_bytes=40 * 32 * 4) as client:
        yield client


@pytest.mark.parametrize(
    ("route", "fields", "code", "cause"),
    [
        ("/encode", {"text": ["a", prose(45)]}, "input_too_long", "Input 1 has"),
        ("/encode", {"input_ids": [1] * 41, "truncate": True}, "input_too_long", "never cut"),
        ("/encode", {"text": "é" * 251, "truncate": True}, "input_too_long", "502 bytes"),
        ("/tokenize", {"text": "é" * 251}, "input_too_long", "502 bytes"),
        ("/tokenize", {"text": ["a " * 25] * 3}, "response_too_large", "fewer or shorter"),
        ("/encode", {"text": ["a"] * 4}, "too_many_inputs", "4 inputs"),
        ("/encode", {"input_ids": [[1]] * 4}, "too_many_inputs", "4 inputs"),
        ("/encode", {"input_ids": [1] * 11}, "response_too_large", "binary form"),
    ],
)
def test_limits(strict, route, fields, code, cause):
    error = error_of(strict.post(route, json=fields), 422)
    assert error["code"] == code
    assert cause in error["message"]


def test_the_reply_limit_counts_the_forms_own_bytes(strict):
    assert strict.post("/encode", json={"input_ids": [1] * 10}).status_code == 200
    assert strict.post("/encode", json={"input_ids": [1] * 40}, headers=BINARY).status_code == 200
    two = {"input_ids": [[1] * 40] * 2}
    error_of(strict.post("/encode", json=two, headers=BINARY), 422)
    assert strict.post("/encode", json=two | {"dtype": "float16"}, headers=BINARY).status_code == 200


def test_a_flood_of_lists_is_refused_but_brackets_in_a_text_are_text(tiny):
    assert "lists and objects" in error_of(tiny.post("/encode", json={"input_ids": [[1]] * 300_000}), 422)["message"]
    assert (
        tiny.post("/encode", json={"text": '\\"[[{{' * 70_000, "truncate": True, "pooling": "max"}).status_code == 200
    )


def test_a_large_body_is_a_413(strict):
    assert "--max-body-bytes" in error_of(strict.post("/encode", content=b" " * 2001), 413)["message"]


def test_wrong_routes_have_the_same_shape(tiny):
    assert error_of(tiny.get("/embed"), 404)["code"] == "not_found"
    assert "Use POST" in error_of(tiny.get("/encode"), 405)["message"]
