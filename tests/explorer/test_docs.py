"""Swagger UI at /docs. The visitor checks that it asks no other host, and breaks no policy."""

import json
import os
import subprocess

import numpy as np
import safetensors.numpy
from playwright.sync_api import expect

from tests.explorer.visitor import KEY
from tests.support.serving import encode


def open_docs(visitor, server, prefix=""):
    visitor.has_own_page = True
    visitor.origins.add(server.url)
    visitor.page.goto(f"{server.url}{prefix}/docs")


def unfold(visitor, path):
    route = visitor.page.locator(f'.opblock:has([data-path="{path}"])')
    route.locator(".opblock-summary-control").click()
    return route


def execute(route):
    with route.page.expect_response(lambda response: response.request.resource_type == "fetch") as sent:
        route.locator("button.execute").click()  # finding it by role takes long in this page
    expect(route.locator(".live-responses-table tbody .response-col_status")).to_have_text(str(sent.value.status))
    return sent.value


def test_the_offered_requests_succeed(visitor, t5):
    open_docs(visitor, t5)
    for path in ["/encode", "/decode", "/bias", "/tokenize", "/v1/embeddings", "/info"]:
        route = unfold(visitor, path)
        response = execute(route)
        route.locator(".opblock-summary-control").click()  # or each later step would draw this reply again
        assert (response.status, response.url.split("?")[0]) == (200, t5.url + path), response.text()


def test_every_route_is_listed_and_a_reply_is_shown_whole(visitor, t5):
    paths = t5.client.get("/openapi.json").json()["paths"]
    body = {"text": "the cat sat " * 3, "output_attentions": True, "layers": [0]}
    open_docs(visitor, t5)
    route = unfold(visitor, "/encode")
    route.locator("textarea").fill(json.dumps(body))
    execute(route)

    assert set(visitor.page.locator(".opblock-summary-path").all_inner_texts()) == set(paths)
    shown = route.locator(".live-responses-table .highlight-code pre").inner_text()
    assert len(shown) > 50_000
    assert json.loads(shown) == t5.client.post("/encode", json=body).json()


def test_the_binary_form_can_be_chosen_and_saved(visitor, t5):
    [expected] = encode(t5.client, text="Hello world")
    open_docs(visitor, t5)
    route = unfold(visitor, "/encode")
    route.get_by_label("Media Type", exact=True).first.select_option("application/x-safetensors")
    execute(route)
    with visitor.page.expect_download() as download:
        route.get_by_role("link", name="Download file").click()

    tensors = safetensors.numpy.load_file(download.value.path())
    np.testing.assert_array_equal(tensors["0.encoding"], expected["encoding"])


def test_the_key_is_sent_and_is_in_the_curl_command(visitor, locked):
    visitor.expected_failures = [401]
    open_docs(visitor, locked)
    route = unfold(visitor, "/tokenize")
    assert execute(route).status == 401

    visitor.page.get_by_role("button", name="Authorize", exact=True).click()
    visitor.page.locator(".modal-ux input").fill(KEY)
    visitor.page.keyboard.press("Enter")
    visitor.page.locator(".close-modal").click()
    response = execute(route)

    command = route.locator("pre.curl").inner_text()
    printed = subprocess.check_output(["sh", "-c", command], env=os.environ | {"no_proxy": "*"})
    assert response.status == 200
    assert json.loads(printed) == response.json()


def test_requests_stay_behind_a_path_prefix(visitor, t5):
    prefix = f"{t5.url}/models/t5"
    visitor.page.route(
        f"{prefix}/**", lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, t5.url)))
    )
    open_docs(visitor, t5, "/models/t5")

    assert execute(unfold(visitor, "/health")).json() == {"status": "ok"}
    assert [request.url for request in visitor.requests if not request.url.startswith(f"{prefix}/")] == []


def test_a_schema_that_fails_to_load_is_said_and_can_be_tried_again(visitor, t5):
    visitor.expected_failures = [502]
    visitor.page.route("**/openapi.json", lambda route: route.fulfill(status=502, body="Bad Gateway"), times=1)
    open_docs(visitor, t5)
    expect(visitor.alert).to_have_text("The API reference could not be loaded: openapi.json came with status 502.")

    visitor.button("Retry").click()
    expect(visitor.page.locator('[data-path="/encode"]')).to_be_visible()
    expect(visitor.page.get_by_text("Loading")).to_have_count(0)


def test_the_policy_allows_no_inline_script_or_style(t5):
    policy = t5.client.get("/docs").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
