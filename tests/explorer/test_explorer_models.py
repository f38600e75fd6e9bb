"""The explorer on other kinds of model: classic encoders, a bias table for each layer, and a decoder."""

from contextlib import ExitStack

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.export.test_families import umt5
from tests.support import checkpoints
from tests.support.serving import encode, live

TEXT = "The museum by the river was founded in 1887 ☃"
SOURCE = "translate English to German: The river had frozen."
CELL = {"layer": 1, "head": 2, "query": 6, "key": 3}
ONE_HEAD = {"output_attentions": True, "layers": [1], "heads": [2]}


@pytest.fixture(scope="module")
def serve(bundle_of):
    """Servers outlive the pages, which would log an error if one went away under them."""
    with ExitStack() as servers:
        yield lambda model, **options: servers.enter_context(live(bundle_of(model, **options)))


@pytest.fixture(scope="module")
def translator(serve):
    return serve(checkpoints.T5_SMALL, decoder=True)


def views(visitor):
    return visitor.page.get_by_role("navigation").get_by_role("button").all_inner_texts()


def test_a_classic_model_has_scaled_scores_and_no_bias(visitor, serve):
    server = serve(checkpoints.MINILM)
    [result] = encode(server.client, text=TEXT, output_qkv=True, **ONE_HEAD)
    visitor.open(server, text=TEXT, **CELL)
    visitor.await_overview()

    score = result["queries"][0, 0, 6] @ result["keys"][0, 0, 3] / np.sqrt(32)
    assert visitor.arithmetic() == pytest.approx({"Score": score, "Weight": result["attentions"][0, 0, 6, 3]}, abs=6e-4)
    assert visitor.page.locator(".tokens .unknown").count() == result["unknown_tokens"] == 1
    assert views(visitor) == ["Attention", "Heads off"]
    expect(visitor.figure("Position bias")).to_have_count(0)


def test_mpnet_adds_its_bias_to_scaled_scores(visitor, serve):
    server = serve(checkpoints.MPNET)
    [result] = encode(server.client, text=TEXT, output_qkv=True, output_position_bias=True, **ONE_HEAD)
    visitor.open(server, text=TEXT, **CELL)
    visitor.await_overview()
    shown = visitor.arithmetic()
    visitor.press("Position bias")

    assert shown["Content"] == pytest.approx(result["queries"][0, 0, 6] @ result["keys"][0, 0, 3] / 8, abs=1e-3)
    assert shown["Weight"] == pytest.approx(result["attentions"][0, 0, 6, 3], abs=1e-4)
    assert shown["Bias"] == visitor.readout("Position bias")
    assert shown["Bias"] == pytest.approx(result["position_bias"][0, 0, 6, 3], abs=1e-3)


def test_umt5_shows_the_table_of_the_chosen_layer(visitor, serve, tmp_path):
    """Its decoder has more layers than its encoder."""
    umt5(tmp_path / "umt5")
    server = serve(tmp_path / "umt5")
    visitor.open(server, view="bias", **CELL)
    for stack, layer in [("Encoder", 1), ("Decoder", 2), ("Encoder", 0)]:
        reply = server.client.get("/bias", params={"stack": stack.lower(), "query_length": 16}).json()
        visitor.page.get_by_label("Stack").select_option(stack)
        visitor.page.get_by_role("combobox", name="Layer").select_option(str(layer))
        visitor.settle()

        assert visitor.readout("Position bias") == pytest.approx(reply["position_bias"][layer][2][6][3], abs=1e-3)
        first_bucket = [visitor.number(value) for value in visitor.rows("Learned values")[0][2:]]
        assert first_bucket == pytest.approx(reply["table"][layer][0], abs=0.006)


@pytest.mark.parametrize("target", ["", "Der <b>Fluss</b> war 'zugefroren'."])
def test_the_decoder_shows_cross_and_masked_attention(visitor, translator, target):
    [result] = encode(translator.client, "/decode", text=SOURCE, **ONE_HEAD, **({"target": target} if target else {}))
    visitor.open(translator, text=SOURCE)
    visitor.press("Decoder")
    if target:
        visitor.type("Target", target)
    visitor.press("Layer 1, head 2")
    visitor.tokens("Target tokens").nth(4).click()
    visitor.tokens("Source tokens").nth(2).click()
    visitor.settle()

    assert visitor.page.locator(".output").text_content() == result["text"]
    assert visitor.tokens("Target tokens").all_text_contents() == result["target_tokens"]
    np.testing.assert_allclose(visitor.shading("Target tokens"), np.exp(result["logprobs"]), atol=1e-4)
    np.testing.assert_allclose(visitor.shading("Source tokens"), result["cross_attentions"][0, 0, 4], atol=1e-4)
    assert visitor.readout("Cross attention") == pytest.approx(result["cross_attentions"][0, 0, 4, 2], abs=1e-4)
    assert visitor.readout("Masked attention") == pytest.approx(result["attentions"][0, 0, 4, 2], abs=1e-4)
    expect(visitor.figure("Masked attention").locator(".readout")).to_contain_text(
        f"→ {result['target_tokens'][1]} (2)"
    )

    visitor.tokens("Source tokens").nth(5).click()
    visitor.settle()
    assert visitor.readout("Masked attention") == 0


def test_the_decoders_overview_shows_either_kind(visitor, translator):
    [result] = encode(translator.client, "/decode", text=SOURCE, output_attentions=True)
    visitor.page.set_viewport_size({"width": 340, "height": 700})
    visitor.open(translator, view="decoder", text=SOURCE)

    for kind, field in [("Cross attention", "cross_attentions"), ("Masked attention", "attentions")]:
        visitor.page.get_by_label("Show").select_option(kind)
        visitor.settle()
        visitor.await_overview()
        drawn = visitor.darkness(visitor.page.get_by_role("button", name="Layer 4, head 3"))
        assert np.corrcoef(drawn.ravel(), np.sqrt(result[field][4, 3]).ravel())[0, 1] > 0.98
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= 340
