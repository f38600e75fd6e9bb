import json
import re
import socket
from dataclasses import replace

import httpx
import pytest

from t5serve.engine.engine import Engine
from t5serve.runtime.cpu import STOCK_TILING
from tests.support.serving import encode, error_of, in_process, live, metric, wait_until

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_metrics_count_requests_batches_and_padding_under_bounded_labels(tiny_bundle):
    def padding(session):
        return replace(session, tuning=replace(session.tuning, tiling=STOCK_TILING))

    with in_process(tiny_bundle, padding) as client:
        encode(client, input_ids=[[5] * 10, [5] * 30])
        for path in ("/private-1", "/private-2", "/bias?private=3", "/static/icon.svg"):
            client.get(path)
        text = client.get("/metrics").text
    expected = {
        'requests_total{route="/encode",status="200"}': 1,
        'requests_total{route="other",status="404"}': 2,
        'requests_total{route="/bias",status="422"}': 1,
        'requests_total{route="/static",status="200"}': 1,
        'request_seconds_count{route="/encode"}': 1,
        "queue_wait_seconds_count": 1,
        "queue_tokens": 0,
        "batch_size_sum": 2,
        "tokens_total": 40,
        "padding_share_sum": pytest.approx(1 / 3),
    }
    assert {name: metric(text, f"t5serve_{name}") for name in expected} == expected
    assert "private" not in text


def test_gauges_name_the_model_and_count_the_requests_in_progress(tiny_bundle):
    with live(tiny_bundle) as server:
        labels = 'fingerprint="{fingerprint}",model="{model}",version="{version}"'
        assert metric(server.client, "t5serve_info{" + labels.format(**server.client.get("/info").json()) + "}") == 1
        assert "\nt5serve_requests_in_flight 0.0\n" in server.client.get("/metrics").text
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as caller:
            caller.sendall(b"POST /encode HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n")
            wait_until(lambda: metric(server.client, "t5serve_requests_in_flight") == 1)
        wait_until(lambda: metric(server.client, "t5serve_requests_in_flight") == 0)


def test_replies_carry_their_timing_and_an_id(tiny):
    response = tiny.post("/encode", json={"text": "a"}, headers={"X-Request-ID": "job-7"})
    assert response.headers["X-Request-ID"] == "job-7"
    stages = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["Server-Timing"])}
    assert list(stages) == ["read", "queue", "inference", "total"]
    assert 0 < stages["inference"] < stages["total"]
    made = {tiny.get("/nowhere", headers={"X-Request-ID": 'a "b" <c>'}).headers["X-Request-ID"] for _ in range(2)}
    assert len(made) == 2
    assert all(re.fullmatch("[0-9a-f]{16}", request_id) for request_id in made)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_one_line_for_each_request_but_healthy_probes_and_no_text_in_it(tiny_bundle, log_format):
    with live(tiny_bundle, "--log-format", log_format) as server:
        server.client.post("/encode?private", json={"input_ids": [5, 6]}, headers={"X-Request-ID": "first"})
        assert [server.client.request(method, "/health").status_code for method in ("GET", "HEAD")] == [200, 200]
        traceparent = f"00-{TRACE_ID}-00f067aa0ba902b7-01"
        server.client.post("/encode", json={"text": "private", "private": 1}, headers={"traceparent": traceparent})
        server.client.get("/private%0Aline", headers={"X-Request-ID": "last", "traceparent": "00-private-1-01"})
        wait_until(lambda: "last" in server.log.read_text())
        lines = server.log.read_text().splitlines()
    assert "private" not in "".join(lines)
    assert "POST /encode 200" in lines[-3]
    assert f", code invalid_value, trace {TRACE_ID}" in lines[-2]
    if log_format == "json":
        *_, served, refused, lost = map(json.loads, lines)
        assert served.items() >= {"route": "/encode", "status": 200, "tokens": 2, "request_id": "first"}.items()
        assert (refused["code"], refused["trace_id"], lost["code"]) == ("invalid_value", TRACE_ID, "not_found")
        assert "code" not in served and "trace_id" not in lost


def test_a_bug_is_a_500_in_the_usual_shape(tiny, monkeypatch):
    monkeypatch.setattr(Engine, "bias", None)
    response = tiny.get("/bias")
    assert response.headers["X-Request-ID"] in error_of(response, 500)["message"]


def test_the_log_and_the_metric_count_pads_and_usage_does_not(bundle_of, tiny_checkpoint):
    fields = {"input_ids": [5, 1, 0, 0, 0], "attention_mask": [1, 1, 0, 0, 0], "target_ids": [7, 8, 9, 1]}
    with live(bundle_of(tiny_checkpoint, decoder=True)) as server:
        reply = server.client.post("/decode", json=fields).json()
        [logged] = wait_until(lambda: re.findall(r"/decode 200 .* (\d+) tokens", server.log.read_text()))

        assert int(logged) == metric(server.client, "t5serve_tokens_total") == 5 + 4
        assert reply["usage"]["tokens"] == 2 + 4
