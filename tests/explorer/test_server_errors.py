"""A server that is slow, refuses, goes away, or comes back with another model."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.explorer.visitor import KEY, PHONE, TEXT, WEIGHTS, darkness, looks_like
from tests.support.checkpoints import prose, save_bert
from tests.support.serving import encode

SHORT = "the cat sat by the river"


def assert_out_of_date(visitor):
    expect(visitor.results).to_have_css("opacity", "0.35")
    expect(visitor.button(f"Save SVG: {WEIGHTS}")).to_be_disabled()
    expect(visitor.button(f"Save PNG: {WEIGHTS}")).to_be_disabled()


def assert_shows(visitor, server, text, layer=0, head=0):
    """The text, the large map, the arithmetic, the ranking and the small map all have this server's numbers."""
    [result] = encode(server.client, text=text, output_attentions=True)
    weights = result["attentions"][layer, head]
    expect(visitor.results).to_have_css("opacity", "1")
    expect(visitor.button(f"Save SVG: {WEIGHTS}")).to_be_enabled()
    expect(visitor.alert).to_have_count(0)
    np.testing.assert_allclose(visitor.shading(), weights[0], atol=1e-4)
    shown = [visitor.value(WEIGHTS), visitor.arithmetic()["Weight"], visitor.ranking()[layer, head]]
    np.testing.assert_allclose(shown, weights[0].max(), atol=1e-4)
    assert looks_like(darkness(visitor.button(f"Layer {layer}, head {head}")), weights)


def test_old_results_are_dimmed_and_a_long_wait_is_said(visitor, t5):
    waiting = visitor.page.get_by_text("Still waiting for the server")
    visitor.open(t5, text=TEXT)
    release = visitor.hold()
    visitor.field("Text").fill(SHORT)

    assert_out_of_date(visitor)
    expect(visitor.page.locator(".curl")).to_contain_text(SHORT)
    expect(waiting).to_be_in_viewport()

    release()
    expect(waiting).to_be_hidden()
    assert_shows(visitor, t5, SHORT)


def test_a_slow_response_never_replaces_a_newer_one(visitor, t5):
    [result] = encode(t5.client, text=TEXT, output_attentions=True, layers=[2], heads=[2])
    visitor.open(t5, text=TEXT)
    visitor.page.route("**/encode", lambda route: None, times=1)  # never answered

    with visitor.page.expect_request("**/encode"):
        visitor.button("Layer 1, head 1").click()
    with visitor.page.expect_event("requestfailed") as dropped:
        visitor.press("Layer 2, head 2")

    assert dropped.value.post_data_json["layers"] == [1]
    np.testing.assert_allclose(visitor.shading(), result["attentions"][0, 0, 0], atol=1e-4)


def overloaded(route):
    route.fulfill(status=429, json={"error": {"code": "overloaded", "message": "Raise --max-queue-tokens."}})


def bad_gateway(route):
    route.fulfill(status=502, content_type="text/html", body="<h1>Bad Gateway</h1>")


def cut_off(route):
    response = route.fetch()
    route.fulfill(response=response, body=response.body()[:-100])


def reset(route):
    route.abort("connectionreset")


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (overloaded, "The server is busy. Try again in a moment."),
        (bad_gateway, "The server could not be reached (status 502)."),
        (cut_off, "The response was cut off."),
        (reset, "The server does not answer. Is it still running?"),
    ],
)
def test_a_failed_request_gets_a_plain_message_and_retry(visitor, t5, fail, message):
    visitor.expected_failures = [429, 502, "ERR_CONNECTION_RESET"]
    visitor.open(t5, text=TEXT)
    visitor.page.route("**/encode", fail, times=1)
    visitor.type("Text", SHORT)

    expect(visitor.alert).to_have_text(message)
    expect(visitor.results).to_be_hidden()

    visitor.press("Retry")
    assert_shows(visitor, t5, SHORT)


def test_the_last_head_stays_dimmed_if_only_another_head_of_the_same_text_fails(visitor, t5):
    visitor.expected_failures = [502]
    visitor.open(t5, text=SHORT)
    visitor.page.route("**/encode", bad_gateway, times=1)
    visitor.press("Layer 1, head 1")

    expect(visitor.page.get_by_role("heading", name="Layer 0, head 0")).to_be_visible()
    assert_out_of_date(visitor)


@pytest.mark.parametrize(
    ("view", "box"),
    [("mask", "Text"), ("mask", "Target"), ("decoder", "Target")]
    + [("patching", f"{role} {noun}") for role in ("Clean", "Corrupted") for noun in ("prompt", "answer")],
)
def test_an_error_names_its_text_box_and_leaves_no_older_result(visitor, t5, view, box):
    visitor.expected_failures = [422]
    visitor.follow(t5, view=view, text="Yes", target="Ja", clean="Yes", corrupted="No")
    before = visitor.field(box).input_value()
    visitor.type(box, "river " * 2100)

    expect(visitor.alert).to_contain_text(f"The {box.lower()} is over the server's limit of 2048 tokens. Shorten it")
    assert ("Cut at" in visitor.alert.inner_text()) == box.endswith(("Text", "prompt"))
    expect(visitor.results).to_be_hidden()
    visitor.type(box, before)
    expect(visitor.results).to_be_visible()


def test_the_ranking_and_small_maps_of_another_text_go_if_theirs_fail(visitor, t5):
    def fail_all_but_one_head(route):
        if "output_qkv" in route.request.post_data:
            route.continue_()
        else:
            bad_gateway(route)

    visitor.expected_failures = [502]
    visitor.open(t5, text=TEXT)
    visitor.page.route("**/encode", fail_all_but_one_head)
    visitor.type("Text", SHORT)

    expect(visitor.figure(WEIGHTS)).to_be_visible()
    expect(visitor.group("Heads in order")).to_be_hidden()
    expect(visitor.page.locator(".overview canvas:visible")).to_have_count(0)


@pytest.mark.parametrize("part", ["/info", "/bias", '"dtype"', '"query_positions"'])
def test_retry_reloads_any_other_part_that_failed(visitor, t5, part):
    """The parts: the model's description, its buckets, the small maps, and the ranking."""

    def fail_that_part(route):
        if part in route.request.url + (route.request.post_data or ""):
            bad_gateway(route)
        else:
            route.continue_()

    visitor.expected_failures = [502]
    visitor.page.route(lambda url: "/static/" not in url, fail_that_part)
    visitor.open(t5, text=SHORT)
    expect(visitor.alert).to_be_visible()

    visitor.page.unroute_all()
    visitor.press("Retry")
    assert_shows(visitor, t5, SHORT)


def test_another_precision_under_an_open_page_starts_afresh(visitor, restartable, bundle_of, tiny_checkpoint):
    visitor.open(restartable, text=SHORT)
    before = visitor.ranking()
    restartable.serve(bundle_of(tiny_checkpoint, precision="int8"))
    visitor.press("Layer 1, head 2")

    expect(visitor.page.locator("#model")).to_contain_text("int8")
    expect(visitor.notes).to_contain_text("The server's model has changed.")
    [result] = encode(restartable.client, text=SHORT, output_attentions=True)
    key = int(visitor.readout(WEIGHTS).inner_text().rsplit("(")[-1].split(")")[0])
    assert visitor.ranking() == pytest.approx(dict(np.ndenumerate(result["attentions"][..., 0, key])), abs=1e-4)
    assert visitor.ranking() != before


def test_another_model_is_noticed_when_the_window_gets_the_focus(visitor, restartable, bundle_of, tmp_path):
    visitor.open(restartable, view="bias", text=SHORT)
    restartable.serve(bundle_of(save_bert(tmp_path)))
    visitor.focus_window()

    expect(visitor.notes).to_contain_text("The server's model has changed.")
    expect(visitor.notes).to_contain_text("There is no view “bias” here.")
    visitor.settle()
    assert_shows(visitor, restartable, SHORT)


def test_the_same_model_with_other_limits_is_noticed(visitor, restartable, tiny_bundle):
    [result] = encode(restartable.client, text=prose(20))
    visitor.expected_failures = [422]
    restartable.serve(tiny_bundle, max_length=8)
    visitor.open(restartable, text=prose(20))
    expect(visitor.alert).to_contain_text("limit of 8 tokens")

    restartable.serve(tiny_bundle, max_length=12, truncate=True)
    visitor.press("Retry")
    expect(visitor.tokens()).to_have_count(12)
    expect(visitor.notes).to_contain_text("The server's settings have changed.")
    expect(visitor.field("Cut at the length limit")).to_be_hidden()

    restartable.serve(tiny_bundle)
    visitor.focus_window()
    expect(visitor.tokens()).to_have_text(result["tokens"])
    expect(visitor.notes).not_to_contain_text("cut")


@pytest.mark.parametrize("way", ["focus", "button"])
def test_a_server_that_needs_no_key_any_more_is_noticed(visitor, restartable, tiny_bundle, way):
    visitor.expected_failures = [401]
    restartable.serve(tiny_bundle, api_key=KEY)
    visitor.open(restartable, text=SHORT)
    expect(visitor.field("API key")).to_be_visible()

    restartable.serve(tiny_bundle)
    if way == "focus":
        visitor.focus_window()
    else:
        visitor.press("Ask the server again")

    expect(visitor.field("API key")).to_be_hidden()
    visitor.settle()
    assert_shows(visitor, restartable, SHORT)


def test_a_changed_key_and_a_dropped_one_are_noticed_on_focus(visitor, restartable, tiny_bundle):
    restartable.serve(tiny_bundle, api_key=KEY)
    visitor.open(restartable, text=SHORT)
    visitor.unlock()

    restartable.serve(tiny_bundle, api_key="another")
    visitor.focus_window()
    expect(visitor.alert).to_have_text("The server did not accept this API key.")
    visitor.unlock("another")
    expect(visitor.field("API key")).to_be_hidden()
    expect(visitor.page.locator(".curl")).to_contain_text("T5SERVE_API_KEY")

    restartable.serve(tiny_bundle)
    visitor.focus_window()
    expect(visitor.page.locator(".curl")).not_to_contain_text("T5SERVE_API_KEY")


def test_the_key_prompt_comes_into_view_on_a_scrolled_page(visitor, restartable, tiny_bundle):
    visitor.expected_failures = [401]
    visitor.page.set_viewport_size(PHONE)
    visitor.open(restartable, text=SHORT)
    restartable.serve(tiny_bundle, api_key=KEY)
    visitor.figure("Softmax").get_by_role("application").press("ArrowDown")

    expect(visitor.field("API key")).to_be_in_viewport(ratio=1)
    assert visitor.page.evaluate("scrollY") > PHONE["height"]
    visitor.unlock()
    expect(visitor.field("API key")).to_be_hidden()


def test_the_advice_on_a_long_text_names_the_pages_own_control(visitor, locked):
    visitor.expected_failures = [422]
    visitor.open(locked, text=SHORT)
    visitor.unlock()
    visitor.type("Text", prose(200))

    advice = "The text is over the server's limit of 64 tokens. Shorten it, or tick “Cut at the length limit”."
    expect(visitor.alert).to_have_text(advice)
    expect(visitor.results).to_be_hidden()

    # The small maps are now over the limit on a reply, and have to come in parts.
    visitor.field("Cut at the length limit").check()
    expect(visitor.page.get_by_role("heading", name="64 tokens, cut at the length limit")).to_be_visible()
    visitor.await_overview()
    expect(visitor.alert).to_have_count(0)


def test_the_key_is_asked_for_and_kept_out_of_links_and_commands(visitor, locked):
    visitor.open(locked, text=SHORT)
    expect(visitor.field("API key")).to_be_focused()
    visitor.unlock("wrong")
    expect(visitor.alert).to_have_text("The server did not accept this API key.")

    visitor.unlock()
    visitor.press("Layer 1, head 2")
    assert KEY not in visitor.page.url + visitor.page.content()
    assert visitor.run_curl(T5SERVE_API_KEY=KEY)["results"][0]["tokens"] == visitor.tokens().all_text_contents()

    visitor.page.reload()
    expect(visitor.figure(WEIGHTS)).to_be_visible()
    expect(visitor.field("API key")).to_be_hidden()


def test_the_key_prompt_leaves_the_focus_with_someone_who_is_typing(visitor, t5):
    visitor.expected_failures = [401]
    visitor.open(t5, text="")
    visitor.page.route("**/encode", lambda route: route.fulfill(status=401, json={}))
    visitor.field("Text").press_sequentially("the ")
    expect(visitor.field("API key")).to_be_visible()
    visitor.page.keyboard.type("cat")

    expect(visitor.field("Text")).to_have_value("the cat")
    expect(visitor.field("API key")).to_have_value("")


def test_truncation_is_not_noted_once_the_text_is_rejected_instead(visitor, locked):
    visitor.expected_failures = [422]
    visitor.open(locked, text=prose(200), truncate="true")
    visitor.unlock()
    expect(visitor.notes).to_have_text("The text was cut to 64 tokens.")

    visitor.field("Cut at the length limit").uncheck()
    expect(visitor.alert).to_be_visible()
    expect(visitor.notes).to_be_empty()
