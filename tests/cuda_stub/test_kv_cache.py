"""A GPU's KV cache is one pool, which is sized from its memory and reserved at load."""

import pytest

from t5serve.bundle import folder as files
from tests.cuda_stub import model_scenarios
from tests.cuda_stub.bundles import MONO_T5_3B, T5, write_bundle
from tests.cuda_stub.process import run_on

pytestmark = pytest.mark.cuda_stub


@pytest.fixture(scope="module")
def tokenizer(tiny_bundle):
    return (tiny_bundle / files.TOKENIZER).read_bytes()


@pytest.mark.parametrize(("precision", "cache_tokens"), [("bf16", 65536), ("fp32", 32768)])
def test_an_h100_reranks_64_documents_with_mono_t5_3b_in_one_run_of_each_graph(
    tmp_path, tokenizer, precision, cache_tokens
):
    one_layer = MONO_T5_3B.model_copy(update={"num_layers": 1})
    manifest = files.Bundle.open(write_bundle(tmp_path, one_layer, precision, True, tokenizer)).manifest
    decoding = manifest.decoding.model_copy(update={"architecture": MONO_T5_3B})
    all_layers = manifest.model_copy(update={"architecture": MONO_T5_3B, "decoding": decoding})

    outcome = run_on("H100", model_scenarios.reranking, tmp_path, all_layers)

    assert outcome == {"runs": [("encoder", 64 * 200), ("decoder", 64)], "cache tokens": cache_tokens}


def test_sequences_wait_for_the_pool_and_the_encoder_recovers_after_memory_ran_out(tmp_path, tokenizer):
    folder = write_bundle(tmp_path, T5, "fp32", True, tokenizer)

    outcome = run_on("A100", model_scenarios.encoding_after_a_flood_of_sequences, folder)

    assert outcome["decoded"] == 48
    assert outcome["cache tokens"] < 48 * 1600 / 8
    assert "Failed to allocate memory" in outcome["too large"]
    assert outcome["still held"] <= 2 * 2**20  # each graph's arena keeps its first MiB
    assert outcome["usual"] is None
