"""Switching heads off, against `head_mask` and the decoder's masks."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.explorer.visitor import PHONE, TO_TRANSLATE, is_scrolled_to, number
from tests.support.checkpoints import prose
from tests.support.serving import encode

STEPS = "Each step of the decoder"


def mask_without(heads):
    mask = np.ones((6, 8))
    for layer, head in heads:
        mask[layer, head] = 0
    return mask.tolist()


def chips(result, step):
    """The likeliest tokens of a step, as one cell of the table has them."""
    likeliest = zip(result["top_tokens"][step], np.exp(result["top_logprobs"][step]), strict=True)
    return "".join(f"{token} {probability:.1%}" for token, probability in likeliest)


def test_the_tokens_that_move_most_are_named(visitor, t5):
    [whole] = encode(t5.client, text=TO_TRANSLATE)
    [masked] = encode(t5.client, text=TO_TRANSLATE, head_mask=mask_without([(0, 1), (4, 7)]))
    before = whole["encoding"]
    after = masked["encoding"]
    lengths, moves, new_lengths = np.linalg.norm([before, after - before, after], axis=-1)
    shares = moves / lengths
    visitor.follow(t5, text=TO_TRANSLATE)
    for name in ["Heads off", "Layer 0, head 1", "Layer 2, head 2", "Layer 4, head 7", "Layer 2, head 2"]:
        visitor.press(name)

    tokens, _, moved, cosines = zip(*visitor.rows("Movement of each token"), strict=True)
    assert list(tokens) == whole["tokens"]
    np.testing.assert_allclose(list(map(number, moved)), 100 * shares, atol=0.06)
    np.testing.assert_allclose(list(map(float, cosines)), (before * after).sum(1) / lengths / new_lengths, atol=1e-4)
    names = [f"{tokens[index]} ({index}) by {moved[index]}" for index in np.argsort(-shares)[:3]]
    expect(visitor.page.get_by_text("Moved most")).to_have_text("Moved most: " + ", ".join(names))

    visitor.press("Switch all on")
    assert {row[2] for row in visitor.rows("Movement of each token")} == {"0.0%"}


@pytest.mark.parametrize(
    ("board", "name", "field"),
    [
        ("Encoder", "off", "head_mask"),
        ("Decoder, masked", "masked_off", "decoder_head_mask"),
        ("Decoder, cross", "cross_off", "cross_attn_head_mask"),
    ],
)
def test_the_prediction_and_its_alternatives_change(visitor, t5, board, name, field):
    linked = list(np.ndindex(6, 7))
    request = {"text": TO_TRANSLATE, "max_new_tokens": 6, "top_logprobs": 5}
    [whole] = encode(t5.client, "/decode", **request)
    [masked] = encode(t5.client, "/decode", **request, **{field: mask_without([*linked, (5, 7)])})
    off = "_".join(f"{layer}.{head}" for layer, head in linked)
    visitor.follow(t5, view="mask", text=TO_TRANSLATE, max_new_tokens=6, **{name: off})
    visitor.select("Heads of", board)
    visitor.press("Layer 5, head 7")

    before, after = visitor.page.locator(".output").all_text_contents()
    assert before == whole["text"] != after
    parting = np.argmax(
        [ours != theirs for ours, theirs in zip(whole["target_ids"], masked["target_ids"], strict=False)]
    )
    expect(visitor.page.get_by_text(f"The predictions part at step {parting}.")).to_be_visible()
    _, _, likeliest, given, likeliest_masked = visitor.rows(STEPS)[parting]
    assert likeliest == chips(whole, parting)
    assert likeliest_masked == chips(masked, parting)
    assert given.startswith(masked["target_tokens"][parting])


def test_a_target_is_scored_with_and_without_the_heads(visitor, t5):
    request = {"text": TO_TRANSLATE, "target": "Der Fluss war zugefroren."}
    [whole] = encode(t5.client, "/decode", **request)
    [masked] = encode(t5.client, "/decode", **request, head_mask=mask_without([(0, 1)]))
    visitor.follow(t5, view="mask", off="0.1", **request)

    before, after = visitor.page.get_by_text("The target's log-probability").inner_text().split(" to ")
    assert number(before) == pytest.approx(whole["logprobs"].sum(), abs=1e-3)
    assert number(after) == pytest.approx(masked["logprobs"].sum(), abs=1e-3)


def test_a_phone_shows_before_and_after_side_by_side(visitor, t5):
    visitor.page.set_viewport_size(PHONE)
    visitor.follow(t5, view="mask", text=TO_TRANSLATE, off="0.1", max_new_tokens=3)
    table = visitor.page.get_by_role("region", name=STEPS)
    cells = table.locator("tbody tr").first.locator("td")
    before, likeliest_before, after, likeliest_after = (cell.bounding_box() for cell in cells.all())

    assert table.evaluate("table => table.scrollWidth <= table.clientWidth")
    assert before["y"] == after["y"] and likeliest_before["y"] == likeliest_after["y"]
    assert before["x"] == likeliest_before["x"] < after["x"] == likeliest_after["x"]


def test_the_tables_scroll_to_the_rows_that_the_sentences_name(visitor, t5):
    text = "translate English to German: " + ", ".join(map(str, range(1, 12))) + ". The river had frozen over."
    visitor.page.set_viewport_size(PHONE)
    visitor.follow(t5, view="mask", text=text, off="2.1")

    assert is_scrolled_to(visitor.page.locator(".parting"))
    furthest = int(re.search(r"\((\d+)\) by", visitor.page.get_by_text("Moved most").inner_text())[1])
    assert is_scrolled_to(visitor.page.locator(".movements tbody tr").nth(furthest))


def test_a_truncated_text_is_said_to_be_cut(visitor, locked):
    visitor.open(locked, view="mask", text=prose(200), truncate="true", off="1.1")
    visitor.unlock()

    expect(visitor.notes).to_have_text("The text was cut to 64 tokens.")
    assert len(visitor.rows("Movement of each token")) == 64
