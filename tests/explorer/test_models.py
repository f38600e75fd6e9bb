"""Every view on other families: umT5, ByT5, Marian, BERT and MPNet, all tiny."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.engine.conftest import save_mpnet
from tests.explorer.hosting import hosted
from tests.explorer.test_attention import position_shares
from tests.explorer.visitor import WEIGHTS, darkness, looks_like, number
from tests.support import checkpoints
from tests.support.serving import encode

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

TEXT = "the museum was by a river ☃"
CELL = {"layer": 1, "head": 2, "query": 6, "key": 3}
MARIAN_SIZES = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "init_std": 0.2,
}


@dataclass
class Family:
    save: Callable
    views: list[str]
    snowman: list[str]  # the labels of the text's last character


ALL_VIEWS = ["Attention", "Position bias", "Heads off", "Patching", "Decoder"]
VIEWS_WITH_NO_BIAS = [view for view in ALL_VIEWS if view != "Position bias"]
BYTES = ["☃ E2", "☃ 98", "☃ 83"]
FAMILIES = {
    "umT5": Family(checkpoints.save_umt5, ALL_VIEWS, BYTES),
    "ByT5": Family(checkpoints.save_byt5, ALL_VIEWS, BYTES),
    "Marian": Family(partial(checkpoints.save_marian, **MARIAN_SIZES), VIEWS_WITH_NO_BIAS, ["☃"]),
    "BERT": Family(checkpoints.save_bert, ["Attention", "Heads off", "Patching"], ["☃"]),
}


def with_view(view):
    names = [name for name, family in FAMILIES.items() if view in family.views]
    return pytest.mark.parametrize("name", names)


@pytest.fixture(scope="module")
def serve(bundle_of, tmp_path_factory):
    with ExitStack() as servers:

        @cache
        def serve(name):
            family = FAMILIES[name]
            checkpoint = family.save(tmp_path_factory.mktemp(name))
            bundle = bundle_of(checkpoint, decoder="Decoder" in family.views)
            return servers.enter_context(hosted(bundle))

        yield serve


@pytest.fixture(scope="module")
def mpnet(bundle_of, tmp_path_factory):
    """A sentence model whose own limit is below the server's."""
    folder = save_mpnet(tmp_path_factory.mktemp("MPNet"))
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
        ],
        "sentence_bert_config.json": {"max_seq_length": 16},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    with hosted(bundle_of(folder), max_length=40) as server:
        yield server


@with_view("Attention")
def test_attention(visitor, serve, name):
    server = serve(name)
    [result] = encode(server.client, text=TEXT, output_attentions=True, output_qkv=True)
    weights = result["attentions"]
    content = result["queries"][1, 2, 6] @ result["keys"][1, 2, 3]
    visitor.follow(server, text=TEXT, **CELL)
    visitor.await_overview()

    snowman = FAMILIES[name].snowman
    assert visitor.views() == FAMILIES[name].views
    assert visitor.tokens().all_text_contents()[-1 - len(snowman) : -1] == snowman
    np.testing.assert_allclose(visitor.shading(), weights[1, 2, 6], atol=1e-4)
    assert looks_like(darkness(visitor.button("Layer 1, head 0")), weights[1, 0])
    assert visitor.ranking() == pytest.approx(dict(np.ndenumerate(weights[:, :, 6, 3])), abs=1e-4)

    arithmetic = visitor.arithmetic()
    has_bias = "Position bias" in FAMILIES[name].views
    assert arithmetic["Weight"] == pytest.approx(weights[1, 2, 6, 3], abs=1e-4)
    assert visitor.field("Bias scale").is_visible() == has_bias
    assert ("Share of position" in visitor.page.get_by_role("combobox", name="Rank by").inner_text()) == has_bias
    if has_bias:
        [result] = encode(server.client, text=TEXT, output_attentions=True, output_position_bias=True)
        visitor.select("Rank by", "Share of position")
        assert visitor.ranking() == pytest.approx(dict(np.ndenumerate(100 * position_shares(result))), abs=0.06)
        assert arithmetic["Content"] == pytest.approx(content, abs=1e-3)
    else:
        assert arithmetic["Score"] == pytest.approx(content / np.sqrt(8), abs=1e-3)


@with_view("Position bias")
def test_position_bias(visitor, serve, name):
    """umT5 has a table for each layer, and more layers in its decoder."""
    server = serve(name)
    visitor.follow(server, view="bias", **CELL)

    for stack in ["Decoder", "Encoder"]:
        reply = server.client.get("/bias", params={"stack": stack.lower(), "query_length": 16}).json()
        last = len(reply["table"]) - 1
        visitor.select("Stack", stack)
        assert visitor.page.get_by_role("combobox", name="Layer").is_visible() == (name == "umT5")
        if name == "umT5":
            visitor.select("Layer", last)

        assert visitor.value("Position bias") == pytest.approx(reply["position_bias"][last][2][6][3], abs=1e-3)
        first_bucket = [number(value) for value in visitor.rows("Learned values")[0][2:]]
        assert first_bucket == pytest.approx(reply["table"][last][0], abs=0.006)


@with_view("Heads off")
def test_heads_off(visitor, serve, name):
    server = serve(name)
    info = server.client.get("/info").json()
    mask = np.ones((info["num_layers"], info["num_heads"]))
    mask[1, 2] = 0
    [whole] = encode(server.client, text=TEXT)
    [masked] = encode(server.client, text=TEXT, head_mask=mask.tolist())
    lengths, moves = np.linalg.norm([whole["encoding"], masked["encoding"] - whole["encoding"]], axis=-1)
    visitor.follow(server, view="mask", text=TEXT, max_new_tokens=4)
    visitor.press("Layer 1, head 2")

    moved = [number(row[2]) for row in visitor.rows("Movement of each token")]
    np.testing.assert_allclose(moved, 100 * moves / lengths, atol=0.06)
    if info["decoder"] is None:
        return

    cross_mask = np.ones((info["decoder"]["num_layers"], info["decoder"]["num_heads"]))
    cross_mask[0, 1] = 0
    masks = {"head_mask": mask.tolist(), "cross_attn_head_mask": cross_mask.tolist()}
    [predicted] = encode(server.client, "/decode", text=TEXT, max_new_tokens=4, **masks)
    visitor.select("Heads of", "Decoder, cross")
    visitor.press("Layer 0, head 1")

    first_given = visitor.rows("Each step of the decoder")[0][3]
    assert number(first_given) == pytest.approx(100 * np.exp(predicted["logprobs"][0]), abs=0.06)


@with_view("Decoder")
def test_decoder(visitor, serve, name):
    server = serve(name)
    [predicted] = encode(server.client, "/decode", text=TEXT, max_new_tokens=4)
    [scored] = encode(server.client, "/decode", text=TEXT, target="the cat sat", output_attentions=True)
    last_layer = len(scored["attentions"]) - 1
    visitor.follow(server, view="decoder", text=TEXT, max_new_tokens=4)
    np.testing.assert_allclose(visitor.shading("Target tokens"), np.exp(predicted["logprobs"]), atol=1e-4)

    visitor.type("Target", "the cat sat")
    visitor.press(f"Layer {last_layer}, head 1")
    visitor.click_token(2, "Target tokens")
    np.testing.assert_allclose(visitor.shading("Source tokens"), scored["cross_attentions"][-1, 1, 2], atol=1e-4)
    assert visitor.value("Masked attention") == pytest.approx(scored["attentions"][-1, 1, 2].max(), abs=1e-4)


def test_mpnet_adds_its_bias_to_scaled_scores_and_has_one_stack(visitor, mpnet):
    outputs = {"output_attentions": True, "output_qkv": True, "output_position_bias": True}
    [result] = encode(mpnet.client, text=TEXT, layers=[1], heads=[2], **outputs)
    visitor.follow(mpnet, text=TEXT, **CELL)
    shown = visitor.arithmetic()
    visitor.press("Position bias")

    assert shown["Content"] == pytest.approx(
        result["queries"][0, 0, 6] @ result["keys"][0, 0, 3] / np.sqrt(8), abs=1e-3
    )
    assert shown["Weight"] == pytest.approx(result["attentions"][0, 0, 6, 3], abs=1e-4)
    assert shown["Bias"] == pytest.approx(result["position_bias"][0, 0, 6, 3], abs=1e-3)
    assert shown["Bias"] == visitor.value("Position bias")
    expect(visitor.page.get_by_role("combobox", name="Stack")).to_be_hidden()


def test_mpnet_is_drawn_beyond_its_sentence_limit(visitor, mpnet):
    assert mpnet.client.get("/info").json()["default_max_length"] == 16
    visitor.expected_failures = [422]
    visitor.open(mpnet, text="river " * 30)
    expect(visitor.tokens()).to_have_count(32)
    expect(visitor.figure(WEIGHTS)).to_be_visible()

    visitor.type("Text", "river " * 60)
    expect(visitor.alert).to_contain_text("limit of 40 tokens. Shorten it, or tick “Cut at the length limit”.")
