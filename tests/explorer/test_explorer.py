"""Each view of the explorer, in Chromium, against what the API itself answers."""

import itertools
import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.checkpoints import prose
from tests.support.serving import encode

TEXT = "The museum by the river was founded in 1887, and it measured the winter harvest."
WEIGHTS = "Attention weights"
INTERNALS = {"output_attentions": True, "output_qkv": True, "output_position_bias": True}


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_a_typed_text_shows_its_tokens_with_unknown_ones_marked(visitor, t5_small):
    text = "A river 河流 and a snowman ☃"
    [result] = encode(t5_small.client, text=text)
    visitor.open(t5_small)
    visitor.type("Text", text)

    assert visitor.tokens().all_text_contents() == result["tokens"]
    assert visitor.page.locator(".tokens .unknown").all_text_contents() == ["<unk>"] * result["unknown_tokens"]
    expect(visitor.page.get_by_text("2 unknown to the model")).to_be_visible()


def test_the_overview_draws_every_head_in_its_place(visitor, t5_small):
    [result] = encode(t5_small.client, text=TEXT, output_attentions=True)
    visitor.open(t5_small, text=TEXT)
    visitor.await_overview()

    for layer, head in itertools.product(range(6), range(8)):
        small = visitor.page.get_by_role("button", name=f"Layer {layer}, head {head}")
        weights = result["attentions"][layer, head]
        assert np.corrcoef(visitor.darkness(small).ravel(), np.sqrt(weights).ravel())[0, 1] > 0.98


def test_choosing_a_head_and_a_token_shades_the_text(visitor, t5_small):
    [result] = encode(t5_small.client, text=TEXT, output_attentions=True)
    visitor.open(t5_small, text=TEXT)
    visitor.press("Layer 4, head 5")
    visitor.press("▁founded")

    expected = result["attentions"][4, 5, result["tokens"].index("▁founded")]
    np.testing.assert_allclose(visitor.shading(), expected, atol=1e-4)
    greens = visitor.tokens().evaluate_all("all => all.map(one => +one.style.backgroundColor.split(',')[1])")
    assert np.argmin(greens) == expected.argmax()


def test_the_large_map_draws_each_weight_where_the_pointer_finds_it(visitor, t5_small):
    [result] = encode(t5_small.client, text=TEXT, output_attentions=True)
    weights, n = result["attentions"][1, 2], len(result["tokens"])
    visitor.open(t5_small, text=TEXT, layer=1, head=2)
    figure = visitor.figure(WEIGHTS)
    first, canvas = figure.locator(".cursor").bounding_box(), figure.locator("canvas").bounding_box()
    # Near each cell's corner, clear of the number that is written in it.
    ys, xs = (first[axis] + (np.arange(n) + 0.15) * first["width"] for axis in "yx")

    pixels = visitor.darkness(figure)
    drawn = pixels[np.ix_((ys - canvas["y"]).astype(int), (xs - canvas["x"]).astype(int))]
    assert np.corrcoef(drawn.ravel(), np.sqrt(weights).ravel())[0, 1] > 0.98

    visitor.page.mouse.move(xs[3], ys[9])
    tooltip = figure.locator(".tooltip").inner_text()
    assert tooltip.startswith(f"{result['tokens'][9]} (9) → {result['tokens'][3]} (3)")
    assert visitor.number(tooltip) == pytest.approx(weights[9, 3], abs=1e-4)

    visitor.page.mouse.click(xs[3], ys[9])
    visitor.settle()
    assert figure.locator(".readout").inner_text() == tooltip


@pytest.mark.parametrize(("query", "key"), [(5, 5), (7, 8), (2, 60), (150, 3), (3, 150)])
def test_the_steps_and_the_arithmetic_of_a_cell(visitor, t5_small, query, key):
    text = prose(160)
    [result] = encode(t5_small.client, text=text, layers=[3], heads=[6], **INTERNALS)
    buckets = t5_small.client.get("/bias", params={"query_length": 151, "heads": 0}).json()["buckets"]
    content = result["queries"][0, 0, query] @ result["keys"][0, 0, key]
    bias, weight = (result[name][0, 0, query, key] for name in ("position_bias", "attentions"))
    visitor.open(t5_small, text=text, layer=3, head=6, query=query, key=key)

    arithmetic = visitor.arithmetic()
    assert arithmetic.pop("Weight") == pytest.approx(weight, rel=0.05)
    assert visitor.readout("Softmax") == pytest.approx(weight, rel=0.05)
    place = {"Relative position": key - query, "Bucket": buckets[query][key]}
    assert arithmetic == pytest.approx(place | {"Bias": bias, "Content": content, "Score": content + bias}, abs=1e-3)
    readouts = [visitor.readout(name) for name in ("Content", "Position bias", "Scores")]
    assert readouts == pytest.approx([content, bias, content + bias], abs=1e-3)


def test_how_much_of_a_head_is_position(visitor, t5_small):
    [result] = encode(t5_small.client, text=TEXT, layers=[0], heads=[5], **INTERNALS)
    visitor.open(t5_small, text=TEXT, head=5)

    terms = {"position": result["position_bias"], "content": result["queries"] @ result["keys"].swapaxes(2, 3)}
    for name, scores in terms.items():
        overlap = np.minimum(softmax(scores), result["attentions"]).sum(-1).mean()
        shown = visitor.number(visitor.page.locator(f"[data-overlap={name}]").inner_text())
        assert shown == pytest.approx(100 * overlap, abs=0.51)


@pytest.mark.parametrize(("stack", "first_range"), [("Encoder", "0"), ("Decoder", "0 or more")])
def test_the_bias_view(visitor, t5_small, stack, first_range):
    reply = t5_small.client.get("/bias", params={"query_length": 40, "stack": stack.lower()}).json()
    table = np.array(reply["table"][0])
    visitor.open(t5_small, query=37, key=4)
    visitor.press("Position bias")
    visitor.page.get_by_label("Stack").select_option(stack)
    visitor.page.get_by_label("Length", exact=True).fill("40")
    visitor.page.keyboard.press("Enter")
    visitor.settle()
    visitor.press("Head 5")

    assert visitor.readout("Buckets") == reply["buckets"][37][4]
    assert visitor.readout("Position bias") == pytest.approx(reply["position_bias"][0][5][37][4], abs=1e-3)

    rows = visitor.rows("Learned values")
    assert rows[0][1] == first_range
    for (bucket, distances, *values), expected in zip(rows, reply["ranges"], strict=True):
        assert int(bucket) == expected["bucket"]
        assert {visitor.number(end) for end in distances.split(" to ")} == {expected["min"], expected["max"]} - {None}
        assert list(map(visitor.number, values)) == pytest.approx(table[int(bucket)], abs=0.006)

    in_order = sorted(reply["ranges"], key=lambda one: -np.inf if one["min"] is None else one["min"])
    curves = visitor.page.locator(".curves polyline").all()
    assert len(curves) == 8
    for head, curve in enumerate(curves):
        heights = [-float(point.split(",")[1]) for point in curve.get_attribute("points").split()[::2]]
        assert np.corrcoef(heights, [table[one["bucket"], head] for one in in_order])[0, 1] > 0.9999


def test_switching_heads_off_moves_the_encodings(visitor, t5_small):
    mask = np.ones((6, 8))
    mask[0, 1] = mask[4, 7] = 0
    [whole] = encode(t5_small.client, text=TEXT)
    before, after = whole["encoding"], encode(t5_small.client, text=TEXT, head_mask=mask.tolist())[0]["encoding"]
    lengths, moves, new_lengths = np.linalg.norm([before, after - before, after], axis=-1)
    visitor.open(t5_small, text=TEXT)
    for name in ["Heads off", "Layer 0, head 1", "Layer 2, head 2", "Layer 4, head 7", "Layer 2, head 2"]:
        visitor.press(name)

    tokens, _, moved, cosines = zip(*visitor.rows("Movement of each token"), strict=True)
    assert list(tokens) == whole["tokens"]
    np.testing.assert_allclose(list(map(visitor.number, moved)), 100 * moves / lengths, atol=0.06)
    np.testing.assert_allclose(list(map(float, cosines)), (before * after).sum(1) / lengths / new_lengths, atol=1e-4)

    visitor.press("Switch all on")
    assert {row[2] for row in visitor.rows("Movement of each token")} == {"0.0%"}


def test_a_long_text_fetches_only_what_is_on_view(visitor, t5_small):
    def overview_layers():
        bodies = [json.loads(request.post_data) for request in visitor.requests if request.post_data]
        return [layer for body in bodies if body.get("dtype") == "bfloat16" for layer in body["layers"]]

    text = " ".join(["river"] * 511)
    [result] = encode(t5_small.client, text=text, output_attentions=True, layers=[5], heads=[7])
    visitor.page.set_viewport_size({"width": 375, "height": 300})
    visitor.open(t5_small, text=text, layer=5, head=7, query=511, key=300)

    assert visitor.tokens().count() == 512
    assert visitor.readout(WEIGHTS) == pytest.approx(result["attentions"][0, 0, 511, 300], rel=0.05)
    assert overview_layers() == []
    visitor.await_overview()
    assert sorted(overview_layers()) == list(range(6))

    visitor.requests.clear()
    visitor.tokens().nth(40).click()
    visitor.await_state("query", 40)
    assert [request for request in visitor.requests if request.resource_type == "fetch"] == []


def test_a_slow_reply_never_replaces_a_newer_one(visitor, t5_small):
    [result] = encode(t5_small.client, text=TEXT, output_attentions=True, layers=[2], heads=[2])
    visitor.open(t5_small, text=TEXT)
    visitor.await_overview()
    visitor.page.route("**/encode", lambda route: None, times=1)  # never answered

    with visitor.page.expect_request("**/encode"):
        visitor.page.get_by_role("button", name="Layer 1, head 1").click()
    with visitor.page.expect_event("requestfailed") as dropped:
        visitor.press("Layer 2, head 2")

    assert dropped.value.post_data_json["layers"] == [1]
    np.testing.assert_allclose(visitor.shading(), result["attentions"][0, 0, 0], atol=1e-4)
    expect(visitor.page.get_by_role("alert")).to_have_count(0)


def test_the_keyboard_alone_reaches_tokens_heads_and_cells(visitor, t5_small):
    def keys(*names):
        for name in names:
            visitor.page.keyboard.press(name)
            visitor.settle()

    [result] = encode(t5_small.client, text=TEXT, output_attentions=True)
    visitor.open(t5_small, text=TEXT)
    visitor.page.get_by_label("Text", exact=True).focus()

    keys("Tab", "ArrowRight", "ArrowRight")
    keys("Tab", "ArrowDown", "End", "ArrowLeft", "Enter")
    np.testing.assert_allclose(visitor.shading(), result["attentions"][1, 6, 2], atol=1e-4)

    keys("Tab", "Tab", "ArrowDown", "Shift+ArrowRight")
    expect(visitor.figure(WEIGHTS).get_by_role("application")).to_be_focused()
    assert visitor.readout(WEIGHTS) == pytest.approx(result["attentions"][1, 6, 3, 10], abs=1e-4)


@pytest.mark.parametrize(("path", "view"), [("/", "attention"), ("/", "bias"), ("/", "mask")])
def test_nothing_is_wider_than_a_phone(visitor, t5_small, path, view):
    visitor.page.set_viewport_size({"width": 340, "height": 700})
    visitor.open(t5_small, path, view=view, text="x" * 80 + " " + TEXT)

    expect(visitor.page.locator(".card:visible").first).to_be_visible()
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= 340


def test_the_maps_follow_a_change_of_theme(visitor, t5_small):
    def darkness():
        maps = [visitor.page.locator(".overview button").first, visitor.figure("Softmax")]
        return np.array([np.median(visitor.darkness(one)) for one in maps])

    visitor.open(t5_small, text=TEXT)
    visitor.await_overview()
    assert (darkness() < 150).all()

    visitor.page.emulate_media(color_scheme="dark")
    expect(visitor.tokens().nth(9)).to_have_css("color", "rgb(255, 255, 255)")
    assert (darkness() > 600).all()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_colour_scales_need_no_red_or_green(visitor, t5_small, theme):
    visitor.page.emulate_media(color_scheme=theme)
    visitor.open(t5_small)
    ramp = "async ramp => (await import('./static/explorer/colours.js')).rampOf({ ramp })"
    amount, signed = (np.array(visitor.page.evaluate(ramp, name)) for name in ("amount", "signed"))

    def is_monotonic(colours):
        steps = np.diff((colours[::8] / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722])
        return (steps > 0).all() or (steps < 0).all()

    assert is_monotonic(amount) and is_monotonic(signed[:128]) and is_monotonic(signed[128:])
    blueness = signed[:, 2] - signed[:, :2].mean(1)
    assert (blueness[:96] > 20).all() and (blueness[160:] < -20).all()
