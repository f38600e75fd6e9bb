"""Headless Chromium, and a visitor whose every test also checks the console and the requests."""

import re
import shutil
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

NUMBER = r"[−+]?\d+(?:\.\d+)?(?:e-\d+)?"

DARKNESS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const pixel = (at) => 765 - data[4 * at] - data[4 * at + 1] - data[4 * at + 2];
    const count = (length, each) => Array.from({ length }, (_, index) => each(index));
    return count(canvas.height, (y) => count(canvas.width, (x) => pixel(y * canvas.width + x)));
}"""


class Visitor:
    def __init__(self, page):
        self.page = page
        self.requests, self.errors, self.origins = [], [], set()
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.refusals = []  # Chromium itself logs each reply with an error status, and no page can stop it

    def open(self, server, path="/", **state):
        self.origins.add(server.url)
        self.page.goto("about:blank")
        self.page.goto(f"{server.url}{path}#{urlencode(state)}")
        self.settle()

    def settle(self):
        expect(self.page.locator("main")).to_have_attribute("aria-busy", "false")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.settle()

    def type(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)
        self.await_state(label.lower(), text)

    def await_state(self, name, value):
        self.page.wait_for_url(lambda url: dict(parse_qsl(urlsplit(url).fragment)).get(name) == str(value))
        self.settle()

    def await_overview(self):
        self.page.locator(".overview").scroll_into_view_if_needed()
        expect(self.page.locator(".overview .waiting")).to_have_count(0)

    def figure(self, name):
        return self.page.get_by_role("figure", name=name, exact=True)

    def tokens(self, label="Tokens"):
        return self.page.get_by_role("group", name=label, exact=True).get_by_role("button")

    @staticmethod
    def number(text):
        """The last one in the text."""
        return float(re.findall(NUMBER, text)[-1].replace("−", "-"))

    def readout(self, name):
        """The value in a map's chosen cell."""
        return self.number(self.figure(name).locator(".readout").inner_text())

    def shading(self, label="Tokens"):
        return [self.number(title) for title in self.tokens(label).evaluate_all("all => all.map(one => one.title)")]

    def arithmetic(self):
        names, values = (self.page.locator(f".arithmetic {part}").all_inner_texts() for part in ("dt", "dt + dd"))
        return dict(zip(names, map(self.number, values), strict=True))

    @staticmethod
    def darkness(holder):
        """How far from white each pixel of its canvas is."""
        return np.array(holder.locator("canvas").evaluate(DARKNESS))

    def rows(self, label):
        rows = self.page.get_by_role("region", name=label).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")

    def check(self):
        assert {"http://" + urlsplit(request.url).netloc for request in self.requests} <= self.origins
        expected = tuple(f"Failed to load resource: the server responded with a status of {s}" for s in self.refusals)
        assert [error for error in self.errors if not error.startswith(expected)] == []


# Playwright keeps an event loop running in this thread, which would break other modules' asyncio.run.
@pytest.fixture(scope="module")
def chromium():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("The browser tests need chromium on PATH.")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visitor(chromium):
    with chromium.new_context(viewport={"width": 1280, "height": 1000}) as context:
        context.set_default_timeout(60_000)
        visitor = Visitor(context.new_page())
        yield visitor
        visitor.check()
