"""Attention in tiles is exact, and its memory is linear in the length."""

from pathlib import Path

import pytest
import torch
from transformers import T5EncoderModel

from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import T5_SMALL
from tests.support.reference import assert_close
from tests.support.serving import encode, live


def test_4096_tokens_match_transformers(bundle_of):
    with live(bundle_of(T5_SMALL), "--max-length", 4096) as server:
        [result] = encode(server.client, text=PROSE * 40, truncate=True)
    model = T5EncoderModel.from_pretrained(T5_SMALL).requires_grad_(False)
    assert len(result["input_ids"]) == 4096
    assert_close(result["encoding"], model(torch.tensor([result["input_ids"]])).last_hidden_state[0])


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="only Linux keeps the peak")
@pytest.mark.parametrize(
    ("length", "native_limit", "stock_limit"),
    [(8192, 0.45e9, 1.2e9), pytest.param(16384, 0.65e9, 2e9, marks=pytest.mark.slow)],
)
def test_the_servers_peak_memory(bundle_of, length, native_limit, stock_limit):
    with live(bundle_of(T5_SMALL), "--max-length", length, "--device", "cpu") as server:
        at_rest = server.memory("VmRSS")
        [result] = encode(server.client, text=PROSE * 150, truncate=True, pooling="mean")
        assert len(result["input_ids"]) == length
        is_stock = server.client.get("/info").json()["kernels"] == "stock"
        assert server.memory("VmHWM") < (stock_limit if is_stock else native_limit)
        kept = server.memory("VmRSS") - at_rest
        assert kept < 0.2 * (server.memory("VmHWM") - at_rest)
