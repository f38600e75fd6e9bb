"""What a request declares about its body, and about the reply, is honoured or refused by name."""

import gzip
import json

import pytest

from tests.support.serving import error_of

TEXT = "the café by the river"
REQUEST = json.dumps({"text": TEXT}, ensure_ascii=False)
JSON = "application/json"
SAFETENSORS = "application/x-safetensors"


def post(client, content, content_type, route="/encode"):
    return client.post(route, content=content, headers={"Content-Type": content_type})


@pytest.mark.parametrize(
    ("content_type", "content"),
    [
        ("application/x-www-form-urlencoded", REQUEST.encode()),  # curl -d
        ("application/json", REQUEST.encode("utf-8-sig")),
        ("application/json; charset=utf-16", REQUEST.encode("utf-16")),
        ('Application/JSON;Charset="ISO-8859-1"', REQUEST.encode("latin-1")),
        ("text/plain", TEXT.encode()),
        ("text/plain", TEXT.encode("utf-8-sig")),
        ("text/plain; charset=windows-1252", TEXT.encode("cp1252")),
        ("text/plain; a*0=x; a*=y", TEXT.encode()),
    ],
)
def test_a_body_is_read_as_it_is_labelled(tiny, content_type, content):
    assert post(tiny, content, content_type).json() == tiny.post("/encode", json={"text": TEXT}).json()


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Content-Encoding": "gzip"}, "Content-Encoding 'gzip'"),
        ({"Content-Type": "application/json; charset=klingon"}, "charset 'klingon'"),
        ({"Content-Type": "text/plain; charset=zlib"}, "charset 'zlib'"),
        ({"Content-Type": "text/plain; charset=punycode"}, "charset 'punycode'"),
        ({"Content-Type": "text/plain; charset=ascii"}, "not ASCII"),
        ({"Content-Type": "multipart/form-data; boundary=x"}, "multipart"),
    ],
)
def test_a_declaration_that_is_not_honoured_is_refused_by_name(tiny, headers, cause):
    response = tiny.post("/encode", content=gzip.compress(REQUEST.encode()), headers=headers)
    assert cause in error_of(response, 400)["message"]


@pytest.mark.parametrize(
    ("route", "content"),
    [
        ("/encode", '{"text":"rain"}'),
        ("/encode", '\ufeff\n {"input_ids": [5], "pooling": "mean"}'),
        ("/tokenize", '{"text":"rain"}'),
        ("/decode", '{"text":"rain"}'),
    ],
)
def test_a_json_request_that_is_labelled_as_text_is_refused(tiny, route, content):
    response = post(tiny, content, "text/plain;charset=UTF-8", route)  # as a browser's fetch labels a string
    assert "Content-Type: application/json" in error_of(response, 400)["message"]


@pytest.mark.parametrize("text", ['{"weather": "rain"}', '{"text": "rain"', '["text"]'])
def test_other_json_that_is_labelled_as_text_is_text(tiny, text):
    assert post(tiny, text, "text/plain").json() == tiny.post("/encode", json={"text": text}).json()


def test_a_route_that_takes_no_bare_text_reads_json_whatever_its_label(tiny):
    response = post(tiny, '{"input": "rain"}', "text/plain", "/v1/embeddings")
    assert response.json()["data"] == tiny.post("/v1/embeddings", json={"input": "rain"}).json()["data"]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", JSON),
        ("*/*", JSON),
        ("text/html, application/*;q=0.8", JSON),
        (SAFETENSORS.upper(), SAFETENSORS),
        (f"{JSON}, {SAFETENSORS}", SAFETENSORS),
        (f"*/*, {SAFETENSORS} ; q=0.5", SAFETENSORS),
        (f"{SAFETENSORS};q=0.5, {JSON};charset=utf-8", JSON),
        (f"{SAFETENSORS};q=0", JSON),
    ],
)
def test_accept_chooses_the_form(tiny, accept, expected):
    response = tiny.post("/encode", json={"text": "a"}, headers={"Accept": accept})
    assert (response.status_code, response.headers["Content-Type"]) == (200, expected)


def test_a_whole_number_may_be_written_as_a_float(tiny):
    fields = {"text": "the river", "spans": [[0, 4]], "max_length": 8, "output_attentions": True, "heads": [1]}
    as_floats = fields | {"spans": [[0.0, 4.0]], "max_length": 8.0, "heads": [1.0]}
    response = tiny.post("/encode", json=as_floats)
    assert response.status_code == 200
    assert response.json() == tiny.post("/encode", json=fields).json()
