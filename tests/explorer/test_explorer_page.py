"""What surrounds the views: links, curl commands, the key, errors, the policy, and the API reference."""

import json
import os
import shutil
import struct
import subprocess

import numpy as np
import pytest
import transformers
from playwright.sync_api import Error, expect

from tests.support.checkpoints import prose, save_t5
from tests.support.serving import encode, error_of, live

KEY = "open-sesame"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
AWKWARD = (
    """it's <b id="bold">"so"</b> </textarea><img src=x> &amp; $(echo no) `echo no` $HOME !! \\n '\\''\n#a=b%20+ 😀"""
)


@pytest.fixture(scope="module")
def strict(bundle_of, tmp_path_factory):
    """A key, low limits, and a checkpoint without a decoder."""
    checkpoint = save_t5(tmp_path_factory.mktemp("explorer") / "encoder", model_class=transformers.T5EncoderModel)
    with live(bundle_of(checkpoint), "--api-key", KEY, "--max-length", 64, "--max-response-bytes", 40_000) as server:
        yield server


def enter_key(visitor, key):
    visitor.page.get_by_label("API key").fill(key)
    visitor.press("Use key")


def run_curl(visitor, **variables):
    if shutil.which("curl") is None:
        pytest.skip("This test needs curl on PATH.")
    command = visitor.page.locator(".curl").first.inner_text()
    environment = os.environ | {"no_proxy": "*"} | variables
    return json.loads(subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True).stdout)


def test_a_link_restores_the_view(visitor, t5_small):
    visitor.open(t5_small)
    visitor.type("Text", AWKWARD)
    visitor.press("Layer 3, head 1")
    visitor.tokens().nth(6).click()
    visitor.await_state("query", 6)
    link, before = visitor.page.url, visitor.page.locator("main").inner_text()

    visitor.page.goto("about:blank")
    visitor.page.goto(link)
    visitor.settle()
    assert visitor.page.get_by_label("Text", exact=True).input_value() == AWKWARD
    assert visitor.page.locator("main").inner_text() == before

    visitor.page.goto(f"{t5_small.url}/#view=mask&off=1.2")
    expect(visitor.page.get_by_role("button", pressed=True)).to_have_accessible_name("Layer 1, head 2")


@pytest.mark.parametrize("view", ["attention", "bias", "mask", "decoder", "<i>"])
def test_a_link_with_bad_values_still_opens(visitor, t5_small, view):
    visitor.open(t5_small, view=view, text="", layer=99, head=-1, query="x", key=500, length=0, stack="?", off="9.9_a")

    expect(visitor.page.locator(".results")).to_be_visible()
    expect(visitor.page.get_by_role("alert")).to_have_count(0)
    assert "NaN" not in visitor.page.locator("main").inner_text()


def test_markup_and_quotes_stay_text_in_the_page_and_in_curl(visitor, t5_small):
    visitor.open(t5_small, text=AWKWARD, layer=2, head=1)
    [expected] = encode(t5_small.client, text=AWKWARD, output_attentions=True, layers=[2], heads=[1])

    assert visitor.page.locator("main b, main img").count() == 0
    assert visitor.tokens().all_text_contents() == expected["tokens"]
    [result] = run_curl(visitor)["results"]
    assert (result["input_ids"], result["offsets"]) == (expected["input_ids"], expected["offsets"])
    np.testing.assert_allclose(result["attentions"], expected["attentions"], atol=1e-5)

    visitor.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visitor.press("Copy")
    expect(visitor.page.get_by_text("Copied")).to_be_visible()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == visitor.page.locator(".curl").inner_text()


def test_the_policy_stops_markup_that_a_script_would_let_in(visitor, t5_small):
    policy = t5_small.client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    visitor.open(t5_small)
    visitor.check()
    with pytest.raises(Error, match="TrustedHTML"):
        visitor.page.evaluate("document.body.innerHTML = '<b>text</b>'")
    visitor.errors[:] = [error for error in visitor.errors if "TrustedHTML" not in error]


def test_the_map_is_saved_as_a_png(visitor, t5_small):
    visitor.open(t5_small, layer=1, head=4)
    with visitor.page.expect_download() as download:
        visitor.press("Save PNG: Attention weights")

    picture = download.value.path().read_bytes()
    assert download.value.suggested_filename == "t5-small-layer-1-head-4.png"
    assert picture.startswith(b"\x89PNG") and min(struct.unpack(">II", picture[16:24])) > 1000
    assert len(picture) > 30_000  # a blank one compresses to less


def test_the_key_is_asked_for_and_kept_out_of_links_and_commands(visitor, strict):
    visitor.refusals = [401]
    visitor.open(strict, text="the cat sat")
    enter_key(visitor, "wrong")
    refusal = error_of(strict.client.get("/info", headers={"Authorization": "Bearer wrong"}), 401)
    expect(visitor.page.get_by_role("alert")).to_have_text(refusal["message"])

    enter_key(visitor, KEY)
    visitor.press("Layer 1, head 2")
    visitor.await_state("head", 2)
    assert KEY not in visitor.page.url + visitor.page.content()
    assert run_curl(visitor, T5SERVE_API_KEY=KEY)["results"][0]["tokens"] == visitor.tokens().all_text_contents()

    visitor.page.reload()
    visitor.settle()
    expect(visitor.figure("Attention weights")).to_be_visible()
    expect(visitor.page.get_by_label("API key")).to_have_count(0)


def test_the_servers_messages_are_shown_in_place_of_stale_results(visitor, strict):
    alert, results = visitor.page.get_by_role("alert"), visitor.page.locator(".results")
    visitor.refusals = [401, 422]
    visitor.open(strict, text="the cat sat")
    enter_key(visitor, KEY)

    visitor.type("Text", prose(200))
    refusal = strict.client.post("/encode", json={"text": prose(200)}, headers=AUTHORIZED)
    expect(alert).to_have_text(error_of(refusal, 422)["message"])
    expect(results).to_be_hidden()

    # The whole overview is now over the limit on a reply, and has to come in parts.
    visitor.page.get_by_label("Cut at the length limit").check()
    expect(visitor.page.get_by_role("heading", name="64 tokens, cut at the length limit")).to_be_visible()
    visitor.await_overview()
    expect(alert).to_have_count(0)

    visitor.press("Position bias")
    visitor.page.get_by_label("Stack").select_option("Decoder")
    expect(alert).to_have_text(error_of(strict.client.get("/bias?stack=decoder", headers=AUTHORIZED), 422)["message"])
    visitor.page.get_by_label("Stack").select_option("Encoder")
    expect(visitor.figure("Buckets")).to_be_visible()


def test_both_pages_work_behind_a_path_prefix(visitor, t5_small):
    prefix = f"{t5_small.url}/models/t5"

    def proxy(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, t5_small.url)))

    visitor.page.route(f"{prefix}/**", proxy)
    visitor.open(t5_small, "/models/t5/")
    visitor.await_overview()
    expect(visitor.page.locator(".curl")).to_contain_text(f"curl '{prefix}/encode'")

    assert [request.url for request in visitor.requests if not request.url.startswith(f"{prefix}/")] == []


def test_static_files_are_revalidated_and_only_they_are_served(tiny):
    script = tiny.get("/static/explorer/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert tiny.get("/static/explorer/main.js", headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    assert tiny.get("/static/explorer/main.js", headers={"If-None-Match": '"older"'}).content == script.content
    for path in ["/static/missing.js", "/static/%2e%2e/pages.py", "/static/explorer"]:
        assert error_of(tiny.get(path), 404)["code"] == "not_found"
    assert error_of(tiny.post("/docs"), 405)["code"] == "method_not_allowed"
