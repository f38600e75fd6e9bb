"""Saved figures."""

import numpy as np
import pytest
from PIL import Image

from tests.explorer.visitor import TEXT, TO_TRANSLATE, WEIGHTS, texts_of
from tests.support.checkpoints import prose
from tests.support.serving import encode

MARK = [0xC2, 0x4E, 0x00]
SAVE_SVG = f"Save SVG: {WEIGHTS}"


def test_an_svg_says_what_it_shows(visitor, t5):
    text = "A river & a <b> in 河流"
    [result] = encode(t5.client, text=text, output_attentions=True)
    visitor.open(t5, text=text, layer=1, head=4, query=2, key=1)
    texts = texts_of(visitor.save(SAVE_SVG).path())

    assert texts[0] == "Attention, layer 1, head 4"
    assert texts.count("▁river") == texts.count("河流") == 2  # once on each axis
    assert {"query", "key", "Attention weight (square-root scale)", "google-t5/t5-small, fp32", text} < set(texts)
    assert f"{result['unknown_tokens']} tokens unknown to the model, labelled as typed." in texts
    tokens = result["tokens"]
    assert texts[-1] == f"{tokens[2]} (2) → {tokens[1]} (1): {result['attentions'][1, 4, 2, 1]:.4f}"


def test_both_formats_show_one_light_picture_even_from_a_dark_phone(visitor, t5, tmp_path):
    visitor.page.emulate_media(color_scheme="dark")
    visitor.page.set_viewport_size({"width": 340, "height": 700})
    visitor.open(t5, text=TEXT, layer=1, head=4)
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


def test_file_names_differ_even_for_texts_that_begin_alike(visitor, t5):
    visitor.open(t5, text=TEXT, layer=1, head=4)
    first = visitor.save(SAVE_SVG).suggested_filename
    visitor.type("Text", TEXT + " Again.")
    second = visitor.save(SAVE_SVG).suggested_filename

    assert first.startswith("t5-small-attention-layer-1-head-4-the-museum-by")
    assert first != second


def test_a_cut_text_is_noted(visitor, locked):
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
    visitor.open(t5, text=TO_TRANSLATE, **state)

    assert entry in texts_of(visitor.save(f"Save SVG: {figure}").path())
