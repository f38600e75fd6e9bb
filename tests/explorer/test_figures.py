"""Saved figures."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from tests.explorer.visitor import PHONE, TEXT, TO_TRANSLATE, WEIGHTS, texts_of
from tests.support.checkpoints import prose
from tests.support.serving import encode

MARK = [0xC2, 0x4E, 0x00]
SAVE_SVG = f"Save SVG: {WEIGHTS}"
PATCHING = {"view": "patching", "clean": "cat", "corrupted": "dog"}


def test_an_svg_says_what_it_shows(visitor, t5):
    text = "A river & a <b> in 河流"
    [result] = encode(t5.client, text=text, output_attentions=True)
    visitor.follow(t5, text=text, layer=1, head=4, query=2, key=1)
    download = visitor.save(SAVE_SVG)
    texts = texts_of(download.path())

    assert download.suggested_filename.startswith("t5-small-attention-layer-1-head-4-a-river-a-b-in")
    assert texts[0] == "Attention, layer 1, head 4"
    assert texts.count("▁river") == texts.count("河流") == 2  # once on each axis
    assert {"query", "key", "Attention weight (square-root scale)", "google-t5/t5-small, fp32", text} < set(texts)
    assert f"{result['unknown_tokens']} tokens unknown to the model, labelled as typed." in texts
    tokens = result["tokens"]
    assert texts[-1] == f"{tokens[2]} (2) → {tokens[1]} (1): {result['attentions'][1, 4, 2, 1]:.4f}"


def test_both_formats_show_one_light_picture_even_from_a_dark_phone(visitor, t5, tmp_path):
    visitor.page.emulate_media(color_scheme="dark")
    visitor.page.set_viewport_size(PHONE)
    visitor.follow(t5, text=TEXT, layer=1, head=4, key=3)
    png = Image.open(visitor.save(f"Save PNG: {WEIGHTS}").path()).convert("RGB")
    visitor.save(SAVE_SVG).save_as(tmp_path / "figure.svg")
    with visitor.page.context.browser.new_page() as viewer:
        viewer.goto((tmp_path / "figure.svg").as_uri())
        viewer.locator("svg").screenshot(path=tmp_path / "svg.png")
    svg = Image.open(tmp_path / "svg.png").convert("RGB")

    assert min(png.size) > 2000
    assert png.getpixel((0, 0)) == svg.getpixel((0, 0)) == (255, 255, 255)
    assert (np.array(png) == MARK).all(-1).sum() > 1000  # the chosen cell's frame
    small = [np.array(picture.resize((100, 100))).ravel() for picture in (png, svg)]
    assert np.corrcoef(small)[0, 1] > 0.99


def test_a_figure_has_a_mark_only_if_a_cell_was_chosen(visitor, t5):
    def is_marked():
        svg = visitor.save(SAVE_SVG).path().read_text()
        assert ("#c24e00" in svg) == ("Marked" in svg)
        return "Marked" in svg

    visitor.follow(t5, text="The cat sat")
    assert not is_marked()
    visitor.press("Layer 1, head 4")
    assert not is_marked()
    visitor.figure(WEIGHTS).get_by_role("application").press("ArrowDown")
    visitor.press("Layer 1, head 5")
    assert is_marked()
    visitor.field(f"Mark the cell: {WEIGHTS}").uncheck()
    assert not is_marked()


def test_a_long_texts_labels_have_ticks_at_their_columns(visitor, restartable):
    visitor.open(restartable, text=prose(130))
    count = visitor.tokens().count()
    svg = ElementTree.parse(visitor.save(SAVE_SVG).path())
    grid = svg.find("{*}image").attrib
    labels = [node.text for node in svg.findall("{*}text") if "rotate" in node.get("transform") and "(" in node.text]
    ticks = re.findall(r"M([\d.]+),[\d.]+v-4", "".join(node.get("d") for node in svg.findall("{*}path")))

    # The number comes first, next to the tick, so that no ▁ stands there.
    positions = [int(re.match(r"\((\d+)\) ", label)[1]) for label in labels]
    columns = (np.array(ticks, float) - float(grid["x"])) / float(grid["width"]) * count
    assert count > 100 and len(positions) > 5
    np.testing.assert_allclose(columns, np.array(positions) + 0.5, atol=1e-3)


@pytest.mark.parametrize(
    ("figure", "state", "change"),
    [
        (WEIGHTS, {"text": "river " * 70 + "cat"}, {"text": "river " * 70 + "dog"}),
        (WEIGHTS, {"text": "The cat"}, {"key": 1}),
        ("Buckets", {"view": "bias"}, {"length": 17}),
        ("Cross attention", {"view": "decoder", "text": TO_TRANSLATE, "max_new_tokens": 2}, {"max_new_tokens": 3}),
        (
            "Patches",
            PATCHING | {"clean_answer": "Die Katze", "corrupted_answer": "Die Hund"},
            {"clean_answer": "Der Katze", "corrupted_answer": "Der Hund"},
        ),
    ],
)
def test_two_different_figures_differ_in_caption_and_name(visitor, t5, figure, state, change):
    def save(state):
        visitor.follow(t5, **state)
        download = visitor.save(f"Save SVG: {figure}")
        texts = texts_of(download.path())
        return download.suggested_filename, texts[texts.index("Model") :]

    first_name, first_caption = save(state)
    second_name, second_caption = save(state | change)
    assert first_name != second_name
    assert first_caption != second_caption


def test_a_truncated_text_is_noted(visitor, locked):
    visitor.open(locked, text=prose(200), truncate="true")
    visitor.unlock()

    assert "The text was cut to 64 tokens." in texts_of(visitor.save(SAVE_SVG).path())


@pytest.mark.parametrize(
    ("state", "figure", "entry"),
    [
        ({"bias_scale": 0.5}, WEIGHTS, "The encoder's position bias is scaled by 0.5."),
        ({"view": "decoder", "target": "Der Fluss"}, "Cross attention", "Der Fluss"),
        ({"view": "bias", "stack": "decoder"}, "Position bias", "Bias, added to the score. Striped: masked"),
    ],
)
def test_a_figure_names_all_that_shaped_it(visitor, t5, state, figure, entry):
    visitor.follow(t5, text=TO_TRANSLATE, **state)

    assert entry in texts_of(visitor.save(f"Save SVG: {figure}").path())
