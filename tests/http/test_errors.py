"""Bad requests get a clear error in the one shape."""

import json
import shutil

import pytest

from t5serve.bundle.folder import Bundle, write_manifest
from tests.support.checkpoints import prose, save_bert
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
        ({"text": "a", "layers": [2], "output_qkv": True}, "layers", "-2 to 1"),
        ({"text": "a", "heads": [0]}, "heads", 'Add "output_attentions": true'),
        ({"text": "a", "layers": [1], "output_hidden_states": True}, "layers", "indices as output_hidden_states"),
        ({"text": "a", "heads": [0] * 10**6}, "heads", "at most 1024"),
        ({"text": "a", "output_hidden_states": [3]}, "output_hidden_states", "-3 to 2"),
        ({"text": "a", "head_mask": [[1, 1, 1]]}, "head_mask", "2 rows of 3"),
        ({"text": "a", "head_mask": [[1, 1, 1], [1, 1]]}, "head_mask", "a row of 2"),
        ({"text": "a", "spans": [[]]}, "spans", "shaped like text"),
        ({"text": ["a"] * 99, "pad_to": 1e308, "padding": "masked"}, "pad_to", "2048"),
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


@pytest.mark.parametrize(
    ("route", "fields", "param", "index"),
    [
        ("/encode", {"text": ["a", "b", "half an emoji \ud83d"]}, "text", 2),
        ("/v1/embeddings", {"input": ["a", "\ude00", "b"]}, "input", 1),
        ("/tokenize", {"text": ["a", "\ude00", "b"]}, "text", 1),
        ("/encode", {"text": ["a", None]}, "text", 1),
        ("/encode", {"text": ["a", prose(50)], "max_length": 9}, "text", 1),
        ("/v1/embeddings", {"input": ["a", "a", prose(3000)]}, "input", 2),
        ("/encode", {"input_ids": [[1], [1, 384]]}, "input_ids", 1),
        ("/encode", {"input_ids": [[1], [1, "2"]]}, "input_ids", 1),
        ("/encode", {"input_ids": [1, 1, "2"]}, "input_ids", None),
        ("/encode", {"text": ["a", "b"], "spans": [[[0, 1]], [[0, 2]]]}, "spans", 1),
        ("/encode", {"text": ["a", "b"], "spans": [[[0, 1]], [[0.5, 1]]]}, "spans", 1),
        ("/encode", {"text": ["a", "b"], "head_mask": [[[1] * 3] * 2, [[1] * 3]]}, "head_mask", 1),
        ("/encode", {"text": ["a", "b"], "head_mask": [[1] * 3, [1, 1, None]]}, "head_mask", None),
        ("/encode", {"text": ["a", "b"], "layers": [0, 5]}, "layers", None),
    ],
)
def test_an_error_names_the_input_at_fault(tiny, route, fields, param, index):
    error = tiny.post(route, content=json.dumps(fields)).json()["error"]
    assert (error["param"], error["index"]) == (param, index)
    assert error["message"].startswith(f"Input {index}") == (index is not None)


@pytest.mark.parametrize(
    ("route", "content", "offered", "withheld"),
    [
        ("/encode", {"text": prose(50), "max_length": 9}, "raise max_length (up to 2048)", "--max-length"),
        ("/encode", {"text": prose(3000)}, "the server's --max-length", "raise max_length"),
        ("/encode", {"text": prose(50), "pad_to": 9, "padding": "masked"}, "raise pad_to", "max_length"),
        ("/encode", {"text": "a", "head_mask": [[1, 1]] * 2}, "head_mask has a row of 2", "heads"),
        ("/encode", {"input_ids": [[5] * 2000] * 99, "output_hidden_states": True}, "fewer or shorter", "heads"),
        ("/encode", {"input_ids": [[5] * 2000] * 9, "output_position_bias": True}, "layers and heads", "pooling"),
        ("/encode", "Hello", "text/plain", '"input"'),
        ("/v1/embeddings", "Hello", '{"input": "Hello world"}', "text"),
        ("/v1/embeddings", {"input": prose(3000)}, '"truncate": true', "max_length"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_only_remedies_that_work_are_offered(tiny, route, content, offered, withheld):
    message = tiny.post(route, json=content).json()["error"]["message"]
    assert offered in message
    assert withheld not in message


def test_nobody_is_told_to_raise_a_limit_that_is_the_models_own(bundle_of, tmp_path):
    with in_process(bundle_of(save_bert(tmp_path / "bert"))) as client:
        for fields in ({"text": prose(200)}, {"text": "a", "max_length": 129}):
            message = error_of(client.post("/encode", json=fields), 422)["message"]
            assert "128" in message
            assert "raise" not in message.lower()


def test_a_checkpoint_that_pads_on_the_left_is_not_padded_on_the_right(tiny_bundle, tmp_path):
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    manifest = Bundle.open(folder).manifest
    tokenization = manifest.tokenization.model_copy(update={"padding_side": "left"})
    write_manifest(folder, manifest.model_copy(update={"tokenization": tokenization}))
    with in_process(folder) as client:
        error = error_of(client.post("/encode", json={"text": "a", "pad_to": 9, "padding": "masked"}), 422)
    assert (error["code"], error["param"]) == ("unsupported_output", "pad_to")


@pytest.fixture(scope="module")
def strict(tiny_bundle):
    limits = {"max_length": 40, "max_inputs": 3, "max_text_bytes": 500, "max_body_bytes": 2000}
    with in_process(tiny_bundle, **limits, max_response_bytes=40 * 32 * 4) as client:
        yield client


@pytest.mark.parametrize(
    ("route", "fields", "code", "cause"),
    [
        ("/encode", {"text": ["a", prose(45)]}, "input_too_long", "Input 1 has"),
        ("/encode", {"input_ids": [1] * 41, "truncate": True}, "input_too_long", "never truncated"),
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
    assert error_of(tiny.get("/nowhere"), 404)["code"] == "not_found"
    assert "Use POST" in error_of(tiny.get("/encode"), 405)["message"]


@pytest.mark.parametrize(
    ("route", "field", "is_named"),
    [
        ("/v1/embeddings", "input", True),
        ("/embed", "inputs", True),
        ("/embed_all", "inputs", True),
        ("/encode", "text", False),
    ],
)
def test_other_servers_routes_name_the_truncate_flag_since_their_clients_lack_the_field(tiny, route, field, is_named):
    left_out = error_of(tiny.post(route, json={field: prose(3000)}), 422)
    turned_off = error_of(tiny.post(route, json={field: prose(3000), "truncate": False}), 422)

    assert ("turn on the server's --truncate" in left_out["message"]) == is_named
    assert "--truncate" not in turned_off["message"]
