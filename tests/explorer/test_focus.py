"""The keyboard's focus stays with the user, whatever the server does."""

import pytest
from playwright.sync_api import expect

from tests.explorer.visitor import KEY, TEXT


def test_typing_goes_on_at_the_caret_after_a_restart(visitor, restartable, tiny_bundle):
    visitor.open(restartable, text="the sat")
    visitor.field("Text").press("Home")
    visitor.keys(*["ArrowRight"] * 4)
    restartable.serve(tiny_bundle, max_length=32)
    visitor.focus_window()
    expect(visitor.notes).to_contain_text("The server's settings have changed.")
    visitor.page.keyboard.type("cat ")

    expect(visitor.field("Text")).to_have_value("the cat sat")


def test_a_token_keeps_the_focus_after_a_restart(visitor, restartable, tiny_bundle):
    visitor.open(restartable, text=TEXT)
    visitor.click_token(3)
    restartable.serve(tiny_bundle, max_length=100)
    visitor.focus_window()
    expect(visitor.notes).to_contain_text("The server's settings have changed.")

    expect(visitor.tokens().nth(3)).to_be_focused()


def test_the_text_box_gets_the_focus_once_the_key_is_accepted(visitor, locked):
    visitor.open(locked, text="the")
    visitor.unlock("wrong")
    expect(visitor.field("API key")).to_be_focused()
    visitor.field("API key").fill(KEY)
    visitor.press("Use key")
    visitor.page.keyboard.type(" cat")

    expect(visitor.field("Text")).to_have_value("the cat")


@pytest.mark.parametrize(("view", "box"), [("attention", "Text"), ("patching", "Corrupted prompt")])
def test_retry_gives_the_focus_back(visitor, restartable, view, box):
    visitor.expected_failures = [502]
    visitor.open(restartable, view=view, text="the", clean="the", corrupted="the")
    visitor.page.route("**/encode", lambda route: route.fulfill(status=502))
    visitor.type(box, "a")
    visitor.page.unroute_all()
    visitor.press("Retry")
    visitor.page.keyboard.type(" cat")

    expect(visitor.field(box)).to_have_value("a cat")


@pytest.mark.parametrize(
    ("view", "group"), [("attention", "Heads in order"), ("attention", "Tokens"), ("bias", "Heads")]
)
def test_down_and_up_move_between_the_lines_of_a_list(visitor, t5, view, group):
    visitor.follow(t5, view=view, text=TEXT)
    first = visitor.group(group).get_by_role("button").first
    first.focus()
    visitor.keys("ArrowDown")
    above, below = first.bounding_box(), visitor.page.locator(":focus").bounding_box()

    assert below["x"] == above["x"]
    assert 0 < below["y"] - above["y"] < 1.5 * above["height"]
    visitor.keys("ArrowUp")
    expect(first).to_be_focused()
