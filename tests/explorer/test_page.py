"""What surrounds the views: links and history, other scripts, curl commands, layout, colours and the policy."""

import numpy as np
import pytest
from playwright.sync_api import Error, expect

from tests.explorer.visitor import PHONE, TEXT, TO_TRANSLATE, WEIGHTS, darkness, plain
from tests.support.checkpoints import prose
from tests.support.serving import encode, error_of

VIEWS = ["attention", "bias", "mask", "patching", "decoder"]
AWKWARD = (
    """it's <b id="bold">"so"</b> </textarea><img src=x> &amp; $(echo no) `echo no` $HOME !! \\n '\\''\n#a=b%20+ 😀"""
)

# The characters of an element's one text node, in the order in which they stand on the screen.
LEFT_TO_RIGHT = """({ firstChild: node }) => {
    const placed = node.data.split("").map((character, index) => {
        const range = new Range();
        range.setStart(node, index);
        range.setEnd(node, index + 1);
        return { character, x: range.getBoundingClientRect().x };
    });
    return placed.sort((a, b) => a.x - b.x).map((one) => one.character).join("");
}"""


def test_a_reload_at_once_restores_the_view(visitor, t5):
    visitor.open(t5)
    visitor.type("Text", AWKWARD)
    visitor.press("Layer 3, head 1")
    visitor.tokens().nth(6).click()
    before = visitor.readout(WEIGHTS).inner_text()
    visitor.page.reload()

    expect(visitor.readout(WEIGHTS)).to_have_text(before)
    expect(visitor.field("Text")).to_have_value(AWKWARD)
    expect(visitor.page.get_by_role("heading", name="Layer 3, head 1")).to_be_visible()


def test_back_undoes_each_step_and_a_run_of_typing_as_one(visitor, t5):
    visitor.open(t5, text="The")
    visitor.page.evaluate("() => { performance.now = () => 1e9 }")  # so that slow typing counts as quick
    visitor.field("Text").press("End")
    visitor.page.keyboard.type(" cat")
    visitor.press("Layer 3, head 1")
    visitor.press("Position bias")

    visitor.page.go_back()
    expect(visitor.page.get_by_role("heading", name="Layer 3, head 1")).to_be_visible()
    visitor.page.go_back()
    expect(visitor.page.get_by_role("heading", name="Layer 0, head 0")).to_be_visible()
    expect(visitor.field("Text")).to_have_value("The cat")
    visitor.page.go_back()
    expect(visitor.field("Text")).to_have_value("The")
    expect(visitor.tokens()).to_have_text(["▁The", "</s>"])
    visitor.page.go_forward()
    expect(visitor.tokens()).to_have_text(["▁The", "▁cat", "</s>"])


@pytest.mark.parametrize("place", ["tokens", "map"])
def test_back_undoes_arrows_even_if_the_first_moved_nothing(visitor, t5, place):
    visitor.open(t5, text="The cat", key=0)
    visitor.page.evaluate("() => { performance.now = () => 1e9 }")  # so that all the presses are one gesture
    start = visitor.page.url
    controls = {"tokens": visitor.tokens().first, "map": visitor.figure(WEIGHTS).get_by_role("application")}
    controls[place].focus()
    visitor.keys("ArrowLeft")
    assert visitor.page.url == start
    visitor.keys("ArrowRight", "ArrowRight")
    assert visitor.page.url != start

    visitor.back()
    assert visitor.page.url == start


def test_a_note_is_only_about_what_was_just_given(visitor, t5):
    visitor.follow(t5, text=TEXT, layer=99, max_new_tokens=2)
    expect(visitor.notes).to_contain_text("The layer must be")
    visitor.click_token(17)
    expect(visitor.notes).to_be_empty()

    for view in ["Position bias", "Decoder"]:  # neither has a query 17
        visitor.press(view)
        expect(visitor.notes).to_be_empty()
    visitor.back()
    expect(visitor.notes).to_be_empty()
    visitor.press("Attention")
    expect(visitor.readout(WEIGHTS)).to_contain_text("(17) →")


def test_a_link_to_what_is_missing_says_what_is_shown_instead(visitor, t5):
    visitor.follow(t5, view="<i>", layer=99, head=8)
    expect(visitor.notes.locator("p")).to_have_text(
        [
            "There is no view “<i>” here. Showing attention.",
            "The layer must be from 0 to 5, not “99”. Showing 5.",
            "The head must be from 0 to 7, not “8”. Showing 7.",
        ]
    )
    expect(visitor.page.get_by_role("heading", name="Layer 5, head 7")).to_be_visible()

    visitor.page.goto(f"{t5.url}/#view=mask&off=1.2_9.9&max_new_tokens=1")
    expect(visitor.notes).to_have_text("This model has no head “9.9” to switch off.")
    expect(visitor.page.get_by_role("button", pressed=True)).to_have_accessible_name("Layer 1, head 2")


@pytest.mark.parametrize("view", VIEWS)
def test_a_link_full_of_bad_values_still_opens(visitor, t5, view):
    numbers = {"layer": 99, "head": -1, "query": "x", "key": 500, "length": 0, "max_new_tokens": -3, "bias_scale": "1x"}
    numbers |= {"patch_layer": 99, "patch_column": "x"}
    visitor.open(
        t5, view=view, text="", clean="dog", corrupted="cat", stack="?", rank="?", site="?", off="9.9_a", **numbers
    )

    expect(visitor.results).to_be_visible()
    expect(visitor.notes).not_to_be_empty()
    expect(visitor.alert).to_have_count(0)
    assert "NaN" not in visitor.page.locator("main").inner_text()


@pytest.mark.parametrize("typed", ["NaN", "", "1,5"])
def test_a_link_with_no_number_gives_the_default(visitor, t5, typed):
    visitor.follow(t5, text=TEXT, layer=1, head=4)
    default = visitor.readout(WEIGHTS).inner_text()
    visitor.follow(t5, text=TEXT, layer=1, head=4, bias_scale=typed, key="x")

    expect(visitor.notes).to_contain_text(f"The bias scale must be from 0 to 3, not “{typed}”. Showing 1.")
    expect(visitor.readout(WEIGHTS)).to_have_text(default)


def test_a_link_that_needs_a_decoder_says_that_there_is_none(visitor, restartable):
    prompts = {"clean": "the river", "corrupted": "the museum"}
    visitor.open(restartable, view="patching", clean_answer="a", corrupted_answer="b", **prompts)
    expect(visitor.notes).to_have_text("This server has no decoder, so Patching compares embeddings, not answers.")
    visitor.type("Corrupted prompt", "the winter")
    expect(visitor.notes).to_be_empty()
    assert "clean_answer=&corrupted_answer=" in visitor.page.url  # so a server with a decoder runs this experiment too

    visitor.follow(restartable, view="mask", cross_off="0.1")
    expect(visitor.notes).to_contain_text("This server has no decoder")


def test_the_pair_chosen_in_attention_outlasts_other_views_and_typing(visitor, t5):
    visitor.follow(t5, text=TEXT, layer=2, head=3, query=6, key=1, max_new_tokens=3)
    visitor.press("Position bias")
    visitor.figure("Buckets").get_by_role("application").press("ArrowDown")
    expect(visitor.readout("Buckets")).to_contain_text("Key 1 − query 7")
    visitor.press("Decoder")
    visitor.click_token(1, "Target tokens")
    visitor.press("Layer 1, head 1")
    visitor.type("Target", "Das Museum")
    visitor.press("Attention")
    visitor.type("Text", TEXT[:-1] + "!")

    expect(visitor.page.get_by_role("heading", name="Layer 2, head 3")).to_be_visible()
    expect(visitor.readout(WEIGHTS)).to_contain_text("▁founded (6) → ▁museum (1)")


def test_unknown_tokens_show_their_characters_and_reverse_nothing(visitor, t5):
    visitor.follow(t5, text="😀 a שלום b עולם c 河流")
    unknown = visitor.page.locator(".tokens .unknown")
    expect(unknown).to_have_text(["😀", "שלום", "עולם", "河流"])
    expect(visitor.page.get_by_text("4 unknown to the model")).to_be_visible()

    unknown.nth(1).click()
    unknown.nth(2).click(modifiers=["Shift"])
    on_screen = plain(visitor.readout("Position bias").evaluate(LEFT_TO_RIGHT))
    assert on_screen.startswith(f"{'שלום'[::-1]} → {'עולם'[::-1]}: −")


def test_markup_and_quotes_stay_text_in_the_page_and_in_curl(visitor, t5):
    visitor.follow(t5, text=AWKWARD, layer=2, head=1)
    [expected] = encode(t5.client, text=AWKWARD, output_attentions=True, layers=[2], heads=[1])

    assert visitor.page.locator("main b, main img").count() == 0
    [result] = visitor.run_curl()["results"]
    assert (result["input_ids"], result["offsets"]) == (expected["input_ids"], expected["offsets"])
    np.testing.assert_allclose(result["attentions"], expected["attentions"], atol=1e-5)

    visitor.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visitor.press("Copy")
    expect(visitor.page.get_by_text("Copied")).to_be_visible()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == visitor.page.locator(".curl").inner_text()


def test_a_long_texts_curl_command_reads_its_body_from_a_file(visitor, t5, tmp_path):
    text = "river" + " " * 140_000 + "harvest"  # more than Linux takes in one argument
    visitor.follow(t5)
    visitor.type("Text", text)
    visitor.save_body(tmp_path)

    [result] = visitor.run_curl(tmp_path)["results"]
    assert result["offsets"][-2][1] == len(text)


def test_the_text_box_grows_with_the_text_and_by_dragging(visitor, t5):
    visitor.open(t5)
    field = visitor.field("Text")
    one_line = field.bounding_box()["height"]
    visitor.type("Text", "\n".join(prose(6).split()))
    box = field.bounding_box()
    assert box["height"] > 3 * one_line

    corner = (box["x"] + box["width"] - 4, box["y"] + box["height"] - 4)
    visitor.page.mouse.move(*corner)
    visitor.page.mouse.down()
    visitor.page.mouse.move(corner[0], corner[1] + 400, steps=4)
    visitor.page.mouse.up()
    assert field.bounding_box()["height"] > box["height"] + 350


@pytest.mark.parametrize("view", VIEWS)
def test_nothing_is_wider_than_a_phone(visitor, t5, view):
    visitor.page.set_viewport_size(PHONE)
    texts = {"text": TO_TRANSLATE + "河" * 80, "clean": "dog " + "河" * 80, "corrupted": "cat " + "河" * 80}
    visitor.follow(t5, view=view, max_new_tokens=4, **texts)

    expect(visitor.results).to_be_visible()
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_maps_follow_a_change_of_theme(visitor, t5):
    def usual_darkness():
        visitor.await_overview()
        maps = [visitor.button("Layer 0, head 0"), visitor.figure("Softmax")]
        return np.array([np.percentile(darkness(one), 40) for one in maps])

    visitor.follow(t5, text=TEXT)
    assert (usual_darkness() < 150).all()

    visitor.page.emulate_media(color_scheme="dark")
    expect(visitor.tokens().nth(9)).to_have_css("color", "rgb(255, 255, 255)")
    assert (usual_darkness() > 600).all()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_colour_scales_need_no_red_or_green(visitor, t5, theme):
    def is_monotonic(colours):
        steps = np.diff((colours[::8] / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722])
        return (steps > 0).all() or (steps < 0).all()

    visitor.page.emulate_media(color_scheme=theme)
    visitor.follow(t5, view="bias")
    ramps = visitor.page.evaluate("async () => (await import('./static/explorer/drawing/colours.js')).pageTheme()")
    amount = np.array(ramps["amount"])
    signed = np.array(ramps["signed"])

    assert is_monotonic(amount) and is_monotonic(signed[:128]) and is_monotonic(signed[128:])
    blueness = signed[:, 2] - signed[:, :2].mean(1)
    assert (blueness[:96] > 20).all() and (blueness[160:] < -20).all()


def test_the_policy_stops_markup_that_a_script_would_let_in(visitor, t5):
    policy = t5.client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    visitor.open(t5)
    visitor.check()
    with pytest.raises(Error, match="TrustedHTML"):
        visitor.page.evaluate("document.body.innerHTML = '<b>text</b>'")
    visitor.errors[:] = [error for error in visitor.errors if "TrustedHTML" not in error]


def test_the_explorer_works_behind_a_path_prefix(visitor, t5):
    prefix = f"{t5.url}/models/t5"

    def proxy(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, t5.url)))

    visitor.page.route(f"{prefix}/**", proxy)
    visitor.open(t5, "/models/t5/")
    visitor.await_overview()

    expect(visitor.page.locator(".curl")).to_contain_text(f"curl '{prefix}/encode'")
    assert [request.url for request in visitor.requests if not request.url.startswith(f"{prefix}/")] == []


def test_static_files_are_revalidated_and_only_they_are_served(t5):
    get = t5.client.get
    script = get("/static/explorer/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert get("/static/explorer/main.js", headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    assert get("/static/explorer/main.js", headers={"If-None-Match": '"older"'}).content == script.content
    for path in ["/static/missing.js", "/static/%2e%2e/pages.py", "/static/explorer"]:
        assert error_of(get(path), 404)["code"] == "not_found"
    assert error_of(t5.client.post("/docs"), 405)["code"] == "method_not_allowed"
