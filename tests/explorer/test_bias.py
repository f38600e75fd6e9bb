"""The position bias view, against /bias."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.explorer.visitor import PHONE, darkness, number


@pytest.mark.parametrize("stack", ["Encoder", "Decoder"])
def test_the_maps_the_table_and_the_curves(visitor, t5, stack):
    reply = t5.client.get("/bias", params={"query_length": 40, "stack": stack.lower()}).json()
    table = np.array(reply["table"][0])
    visitor.follow(t5, view="bias", query=37, key=4)
    visitor.select("Stack", stack)
    visitor.enter("Length", 40)
    visitor.press("Head 5")

    assert visitor.value("Buckets") == reply["buckets"][37][4]
    assert visitor.value("Position bias") == pytest.approx(reply["position_bias"][0][5][37][4], abs=1e-3)

    for (bucket, distances, *values), holds in zip(visitor.rows("Learned values"), reply["ranges"], strict=True):
        assert int(bucket) == holds["bucket"]
        assert {number(end) for end in distances.split(" to ")} == {holds["min"], holds["max"]} - {None}
        assert list(map(number, values)) == pytest.approx(table[int(bucket)], abs=0.006)

    from_left = sorted(reply["ranges"], key=lambda holds: -np.inf if holds["min"] is None else holds["min"])
    inner_buckets = [holds["bucket"] for holds in from_left[2:-1]]  # an outlier at an end is drawn cut off
    for head in (0, 5):
        points = visitor.page.locator(".curves polyline").nth(head).get_attribute("points").split()
        heights = [-float(point.split(",")[1]) for point in points[::2]]
        assert np.corrcoef(heights[2:-1], table[inner_buckets, head])[0, 1] > 0.9999


def test_the_decoders_farthest_bucket_does_not_wash_out_the_rest(visitor, t5):
    """In head 0 it holds 48, and the other buckets stay within 7."""
    visitor.follow(t5, view="bias", stack="decoder", length=300, query=200, key=170)
    figure = visitor.figure("Position bias")
    cell = figure.locator(".cursor").bounding_box()
    canvas = figure.locator("canvas").bounding_box()

    assert -7 < visitor.value("Position bias") < -5
    assert darkness(figure)[int(cell["y"] - canvas["y"]), int(cell["x"] - canvas["x"])] > 400

    figure.get_by_role("application").press("End")
    expect(visitor.readout("Position bias")).to_have_text(
        "Key 299 − query 200 = +99: masked, since the key comes later"
    )


def test_the_tables_headings_stay_in_sight_when_it_scrolls(visitor, t5):
    visitor.page.set_viewport_size(PHONE)
    visitor.follow(t5, view="bias")
    table = visitor.page.get_by_role("region", name="Learned values")
    table.locator("td").last.scroll_into_view_if_needed()

    expect(table.get_by_role("columnheader", name="Head 7")).to_be_in_viewport(ratio=0.9)
    expect(table.get_by_role("rowheader", name="31")).to_be_in_viewport(ratio=0.9)
    expect(table.get_by_role("cell", name="or more")).to_be_in_viewport(ratio=0.9)


def test_too_great_a_length_is_lowered_and_the_page_says_so(visitor, t5):
    visitor.follow(t5, view="bias")
    visitor.enter("Length", 5000)

    expect(visitor.notes).to_have_text("The length must be from 1 to 1024, not “5000”. Showing 1024.")
    expect(visitor.field("Length")).to_have_value("1024")
    expect(visitor.alert).to_have_count(0)
