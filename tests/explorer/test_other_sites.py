"""A real browser on another site's page is refused, while the explorer works. Its names all resolve to loopback."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.serving import live, metric

POST = """async (url) => {
  const response = await fetch(url, { method: "POST", body: new Blob(['{"text": "the cat"}']), mode: "no-cors" });
  return response.status;
}"""
GET = "async ([url, headers]) => (await fetch(url, { headers })).status"


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with live(tiny_bundle, "--allowed-hosts", "proxy.test") as server:
        yield server


@pytest.fixture(scope="module")
def page(chromium):
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
    arguments = ["--disable-gpu", "--no-proxy-server", rules]
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    with chromium.browser_type.launch(executable_path=path, args=arguments) as browser:
        yield browser.new_page()


@pytest.fixture
def other_port(tmp_path):
    """Of a web server with an empty page."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


def count(server, status, route="/encode"):
    return metric(server.client, f't5serve_requests_total{{route="{route}",status="{status}"}}')


def under(name, server):
    return f"http://{name}:{httpx.URL(server.url).port}"


@pytest.mark.parametrize(
    ("site", "name"), [("evil.test", "127.0.0.1"), ("localhost", "localhost"), ("evil.test", "proxy.test")]
)
def test_a_page_on_another_origin_cannot_post(server, page, other_port, site, name):
    refused, served = count(server, 403), count(server, 200)
    page.goto(f"http://{site}:{other_port}/")

    page.evaluate(POST, f"{under(name, server)}/encode")  # the reply is hidden from the page, whatever it is

    assert (count(server, 403), count(server, 200)) == (refused + 1, served)


def test_a_page_whose_name_now_points_here_reads_nothing(server, page):
    page.goto(f"{under('evil.test', server)}/health")  # stands for the page that it served before the rebinding

    assert page.evaluate(POST, "/encode") == 403
    for headers in ({}, {"Accept-Language": ""}, {"Sec-Fetch-Mode": "cors"}):  # it cannot pose as another program
        assert page.evaluate(GET, ["/info", headers]) == 403


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1", "proxy.test"])
def test_the_explorer_works(server, page, name):
    with page.expect_response("**/encode") as reply:
        page.goto(under(name, server))

    assert reply.value.status == 200


def test_under_an_unlisted_name_the_explorer_says_what_to_do(server, page):
    page.goto(under("unlisted.test", server))

    expect(page.get_by_text("--allowed-hosts")).to_be_visible()


@pytest.mark.parametrize("policy", ["strict-origin-when-cross-origin", "no-referrer"])
def test_a_page_cannot_embed_a_route_over_plain_http(server, page, other_port, policy):
    """A name that is not loopback's gets no Sec-Fetch headers, like an address on the LAN."""
    url = f"{under('proxy.test', server)}/bias"
    refused = count(server, 403, "/bias")
    page.goto(f"http://evil.test:{other_port}/")

    page.set_content(
        f'<meta name="referrer" content="{policy}">'
        f'<img src="{url}?heads=0"><script src="{url}?heads=1"></script><link rel="stylesheet" href="{url}?heads=2">'
    )

    assert count(server, 403, "/bias") == refused + 3
    assert page.goto(url).status == 200
