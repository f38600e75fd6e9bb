import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from t5serve import Client, ServerError
from tests.support.checkpoints import prose
from tests.support.reference import assert_close
from tests.support.serving import encode, live, metric, wait_until


@pytest.fixture(scope="module")
def server(bundle_of, tiny_checkpoint):
    limits = ["--max-inputs", 7, "--max-body-bytes", 600, "--max-response-bytes", 12000, "--max-length", 80]
    with live(bundle_of(tiny_checkpoint, decoder=True), *limits, "--api-key", "key") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url, api_key="key") as client:
        yield client


def test_a_long_list_is_split_to_fit_every_limit_and_keeps_its_order(client, tiny, capsys):
    texts = [prose(seed % 20, seed) for seed in range(60)]
    results = client.encode(iter(texts), progress=True)
    for result, expected in zip(results, encode(tiny, text=texts), strict=True):
        assert result.tokens == expected["tokens"]
        assert_close(result.encoding, expected["encoding"])
    assert results[0].embedding is None
    assert results[0].encoding.flags.writeable
    assert "100%" in capsys.readouterr().err
    assert client.encode([]) == []


def test_options_with_an_entry_for_each_text_are_split_with_the_texts(client):
    texts = [prose(3, seed) for seed in range(20)]
    results = client.encode(np.array(texts), spans=[[(0, 1)] * count for count in range(20)])
    assert [len(result.span_embeddings) for result in results] == list(range(20))
    assert [result.text for result in client.decode(texts[:9], target=texts[9:18])] == texts[9:18]
    assert len(client.decode("the cat", max_new_tokens=3)[0].logprobs) == 3
    assert client.encode("the cat", spans=[(0, 3), (4, 7)])[0].span_embeddings.shape == (2, 32)
    assert client.encode(input_ids=np.array([5, 6]), head_mask=np.ones((2, 3)), layers=range(2))[0].input_ids == [5, 6]
    with pytest.raises(ValueError, match="20 of text and 1 of spans"):
        client.encode(texts, spans=[[(0, 1)]])


def test_bfloat16_is_widened(client):
    [exact], [rounded] = client.encode("Hello"), client.encode("Hello", dtype="bfloat16")
    assert rounded.encoding.dtype == np.float32
    assert 0 < np.abs(rounded.encoding / exact.encoding - 1).max() <= 2**-8


def test_bias(client, tiny):
    bias = client.bias(5, 9, heads=[2, 0], stack="decoder")
    expected = tiny.get("/bias?query_length=5&key_length=9&heads=2&heads=0&stack=decoder").json()
    assert (bias.buckets.tolist(), bias.ranges) == (expected["buckets"], expected["ranges"])
    assert_close(bias.position_bias, np.float32(expected["position_bias"]), 0)


def test_an_error_carries_the_servers_message_with_the_callers_index(client, server):
    with pytest.raises(ServerError, match=r"Input 30 has \d+ tokens") as caught:
        client.encode(["a"] * 30 + ["a " * 200], pooling="mean")
    assert (caught.value.status, caught.value.code, caught.value.param) == (422, "input_too_long", "text")
    with Client(server.url) as keyless, pytest.raises(ServerError, match="needs an API key"):
        keyless.encode("a")


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Client(address, retry_seconds=0.3) as client, pytest.raises(ServerError, match=address):
            client.encode("a")


def test_a_full_server_is_asked_again(tiny_bundle):
    texts = [prose(400)] * 30
    with (
        live(tiny_bundle, "--max-queue-tokens", 1) as server,
        Client(server.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        counts = pool.map(lambda _: len(client.encode(texts, pooling="mean")), range(3))
        assert list(counts) == [30] * 3
        assert metric(server.client, 't5serve_requests_total{route="/encode",status="429"}') > 0


def test_50000_texts_in_one_call_through_a_restart(tiny_bundle, tiny):
    distinct = [prose(4, seed) for seed in range(997)]
    with ThreadPoolExecutor() as pool, live(tiny_bundle) as first, Client(first.url) as client:
        call = pool.submit(client.encode, [distinct[i % 997] for i in range(50_000)], pooling="mean")
        wait_until(lambda: metric(first.client, "t5serve_tokens_total") > 20_000)
        first.process.kill()
        first.process.wait()
        with live(tiny_bundle, "--port", first.url.rpartition(":")[2]) as second:
            results = call.result()
            assert metric(second.client, "t5serve_tokens_total") > 0
    expected = np.stack([result["embedding"] for result in encode(tiny, text=distinct, pooling="mean")])
    assert_close(np.stack([result.embedding for result in results]), expected[np.arange(50_000) % 997])


def test_importing_it_loads_no_server():
    code = "import sys; from t5serve import Client; print({'onnxruntime', 'fastapi', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
