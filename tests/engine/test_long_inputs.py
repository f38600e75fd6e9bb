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
@pytest.mark.parametrize(("length", "limit"), [(8192, 1.2e9), pytest.param(16384, 2e9, marks=pytest.mark.slow)])
def test_the_servers_peak_memory(bundle_of, length, limit):
    with live(bundle_of(T5_SMALL), "--max-length", length, "--device", "cpu") as server:
        [result] = encode(server.client, text=PROSE * 150, truncate=True, pooling="mean")
        assert len(result["input_ids"]) == length
        assert server.memory("VmHWM") < limit
        assert server.memory("VmRSS") < 0.6 * server.memory("VmHWM")
