"""A request takes no more memory than it was charged before the work."""

import asyncio
import json
import tracemalloc
from dataclasses import dataclass

import pytest

from t5serve.http import admission
from t5serve.http.admission import Reservation
from t5serve.http.app import create_app
from tests.support.checkpoints import prose
from tests.support.serving import BINARY, engine_of, error_of, unpack

# Blocks of attention weights, and the chunks of a reply, have fixed sizes. The manual counts them with the process.
WORKING_BYTES = 5 * 2**20
ATTENTIONS = {"input_ids": [5] * 1000, "output_attentions": True}


@dataclass
class Spent:
    status: int = 0
    charged_bytes: int = 0
    reply_bytes: int = 0
    peak_bytes: int = 0


@pytest.fixture(scope="module")
def app(bundle_of, tiny_checkpoint):
    with engine_of(bundle_of(tiny_checkpoint, decoder=True)) as engine:
        yield create_app(engine)


@pytest.fixture
def spend(app, monkeypatch):
    """Calls the app as a server would, and keeps nothing of the reply. tracemalloc sees Python's and numpy's memory."""
    spent = Spent()
    reserve = Reservation.reserve

    def counted_reserve(memory, num_bytes):
        spent.charged_bytes += num_bytes
        reserve(memory, num_bytes)

    async def send(message):
        spent.status = message.get("status", spent.status)
        spent.reply_bytes += len(message.get("body", b""))

    def spend(route, fields, accept):
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        scope = {"type": "http", "method": "POST", "path": route, "query_string": b"", "headers": [(b"accept", accept)]}
        tracemalloc.start()
        try:
            asyncio.run(app(scope, messages.get, send))
            spent.peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert spent.status == 200
        return spent

    monkeypatch.setattr(Reservation, "reserve", counted_reserve)
    return spend


@pytest.mark.parametrize(
    "fields",
    [
        ATTENTIONS,
        ATTENTIONS | {"dtype": "float16"},
        ATTENTIONS | {"dtype": "bfloat16"},
        {"input_ids": [5] * 64, "output_attentions": True, "layers": [0], "heads": [0] * 1000},
        {"input_ids": [5] * 64, "output_position_bias": True, "heads": [0] * 1000, "dtype": "bfloat16"},
        {"input_ids": [5] * 100, "output_qkv": True, "heads": [0] * 1000, "dtype": "float16"},
    ],
    ids=["float32", "float16", "bfloat16", "repeated attentions", "repeated bias", "repeated qkv"],
)
def test_a_binary_reply_takes_little_more_than_its_own_size(spend, fields):
    spent = spend("/encode", fields, b"application/x-safetensors")
    assert WORKING_BYTES < spent.reply_bytes <= spent.charged_bytes
    assert spent.peak_bytes < spent.reply_bytes + WORKING_BYTES


@pytest.mark.parametrize("accept", [b"application/json", b"application/x-safetensors"])
@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/encode", {"input_ids": [5] * 600, "output_attentions": True}),
        ("/encode", {"input_ids": [[300] * 500] * 600, "pooling": "mean"}),
        ("/encode", {"text": ["a"] * 300, "pad_to": 200, "padding": "zeroed"}),
        ("/encode", {"text": ["a"] * 2000, "pooling": "mean"}),
        ("/decode", {"text": [prose(100)] * 20, "target": [prose(100)] * 20, "output_attentions": True}),
        ("/tokenize", {"text": [prose(200)] * 400}),
    ],
    ids=["attentions", "ids", "pads", "many texts", "decode", "tokenize"],
)
def test_a_request_keeps_to_its_charge(spend, route, fields, accept):
    spent = spend(route, fields, accept)
    assert WORKING_BYTES < spent.peak_bytes < spent.charged_bytes + WORKING_BYTES  # or no charge would do


@pytest.mark.parametrize("text", [prose(300), '"\\\n' * 200, "a"], ids=["prose", "escapes", "one letter"])
@pytest.mark.parametrize("options", [{"pooling": "mean"}, {"output_qkv": True, "pad_to": 2000, "padding": "masked"}])
def test_a_header_that_safetensors_would_not_read_is_refused_before_inference(tiny, monkeypatch, text, options):
    fields = {"text": [text] * 3, **options}
    response = tiny.post("/encode", json=fields, headers=BINARY)
    assert len(unpack(response)[0]["results"]) == 3
    header_size = int.from_bytes(response.content[:8], "little")

    monkeypatch.setattr(admission, "MAX_SAFETENSORS_HEADER_BYTES", header_size - 1)
    assert error_of(tiny.post("/encode", json=fields, headers=BINARY), 422)["code"] == "response_too_large"
