"""What a map's cells look like on a screen, in a PNG, and in an SVG that another program renders."""

import io
from xml.etree import ElementTree

import numpy as np
import pytest
import resvg_py
from PIL import Image

from tests.explorer.visitor import PHONE, TEXT, WEIGHTS, Visitor
from tests.support.serving import encode

HEAD = {"layer": 4, "head": 1}  # of t5-small, which gives </s> over a third of its weight
PNG_PIXEL_RATIO = 3
COLOURS = "async () => (await import('./static/explorer/drawing/colours.js')).LIGHT.amount"


@pytest.fixture
def retina_visitor(chromium):
    with chromium.new_page(viewport=PHONE, device_scale_factor=2) as page:
        visitor = Visitor(page)
        yield visitor
        visitor.check()


def pixels_of(png):
    return np.array(Image.open(io.BytesIO(png)).convert("RGB"), int)


def render(svg, zoom):
    return pixels_of(bytes(resvg_py.svg_to_bytes(svg_string=svg, zoom=zoom, skip_system_fonts=True)))


def cells_in(pixels, svg, zoom):
    """The part of a rendered figure that its cells fill."""
    image = ElementTree.fromstring(svg).find("{*}image")
    x, y, width, height = (round(zoom * float(image.get(name))) for name in ("x", "y", "width", "height"))
    return pixels[y : y + height, x : x + width]


def weights_shown(visitor, pixels):
    """Reads each pixel off the colour scale. A frame's colour, or a blend with it, is not on that scale."""
    distances = np.abs(pixels[..., None, :] - visitor.page.evaluate(COLOURS)).max(-1)
    assert distances.min(-1).max() <= 1
    return (distances.argmin(-1) / 255) ** 2


def attention_of(server, text):
    [result] = encode(server.client, text=text, output_attentions=True, layers=[HEAD["layer"]], heads=[HEAD["head"]])
    return result["attentions"][0, 0]


def test_the_last_column_of_a_long_text_keeps_its_colour(retina_visitor, t5):
    visitor = retina_visitor
    text = " ".join([TEXT] * 40)  # more tokens than even a saved figure has pixels
    last_column = attention_of(t5, text)[:, -1]
    visitor.open(t5, text=text, query=0, key=len(last_column) - 1, mark="false", **HEAD)
    svg = visitor.save(f"Save SVG: {WEIGHTS}").path().read_text()
    png = pixels_of(visitor.save(f"Save PNG: {WEIGHTS}").path().read_bytes())
    screen = pixels_of(visitor.page.screenshot())
    cursor = visitor.figure(WEIGHTS).locator(".cursor").bounding_box()
    x, y = int(2 * cursor["x"] + cursor["width"]), int(2 * cursor["y"] + cursor["height"])

    columns = {
        "screen": screen[y + 20 : y + 220, x],
        "PNG": cells_in(png, svg, PNG_PIXEL_RATIO)[:, -1],
        "SVG": cells_in(render(svg, 1), svg, 1)[:, -1],
    }
    assert np.median(last_column) > 0.3
    for name, column in columns.items():
        assert np.median(last_column) - 0.02 < np.median(weights_shown(visitor, column)) < last_column.max(), name
    assert f"({len(last_column) - 1}) &lt;/s&gt;" in svg
    assert "Each pixel shows the value farthest from 0 among up to 2 × 2 cells." in svg


def test_a_small_map_on_a_narrow_screen_keeps_its_last_column(visitor, t5):
    text = " ".join([TEXT] * 4)
    visitor.page.set_viewport_size({"width": 300, "height": 700})
    visitor.follow(t5, text=text, rank="entropy")
    visitor.await_overview()
    shown = pixels_of(visitor.button("Layer 4, head 1").locator("canvas").screenshot())

    assert shown.shape[1] < 30
    darkest_column = shown[2:-2, -3:].swapaxes(0, 1)[shown[2:-2, -3:].sum((0, 2)).argmin()]
    assert np.median(weights_shown(visitor, darkest_column)) > np.median(attention_of(t5, text)[:, -1]) > 0.3


@pytest.mark.parametrize("hint", ["optimizeSpeed", "optimizeQuality"])
def test_an_svgs_cells_are_square_outside_a_browser(visitor, t5, hint):
    """The second hint stands for a renderer that smooths every picture."""
    text = " ".join([TEXT] * 10)
    weights = attention_of(t5, text)
    visitor.follow(t5, text=text, **HEAD)
    svg = visitor.save(f"Save SVG: {WEIGHTS}").path().read_text().replace("optimizeSpeed", hint)
    cells = cells_in(render(svg, 3), svg, 3)

    for offset in (0.2, 0.8):  # near opposite corners of each cell
        indices = ((np.arange(len(weights)) + offset) * len(cells) / len(weights)).astype(int)
        shown = weights_shown(visitor, cells[np.ix_(indices[::3], indices)])
        np.testing.assert_allclose(np.sqrt(shown), np.sqrt(weights[::3]), atol=0.01)
