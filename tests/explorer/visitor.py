"""Uses the explorer as a person does, and reads what the page shows."""

import json
import os
import re
import subprocess
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

import numpy as np
from playwright.sync_api import expect

KEY = "open-sesame"
TEXT = "The museum by the river was founded in 1887, and it measured the winter harvest."
PHONE = {"width": 340, "height": 700}
TO_TRANSLATE = "translate English to German: The river had frozen."
WEIGHTS = "Attention weights"  # the name of the large map

BLANK = "about:blank"
NUMBER = r"[−+]?\d+(?:\.\d+)?(?:e-\d+)?"
DIRECTION_MARKS = "[\u2068\u2069]"

# Resizing and scrolling are reported with a frame, and can start more requests.
IS_SETTLED = """async () => {
    for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
    return document.querySelector("main").ariaBusy === "false";
}"""

DARKNESS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const pixel = (at) => 765 - data[4 * at] - data[4 * at + 1] - data[4 * at + 2];
    const count = (length, each) => Array.from({ length }, (_, index) => each(index));
    return JSON.stringify(count(canvas.height, (y) => count(canvas.width, (x) => pixel(y * canvas.width + x))));
}"""

IS_SCROLLED_TO = """node => {
    const scroller = node.closest(".scroller");
    const [inner, outer] = [node.getBoundingClientRect(), scroller.getBoundingClientRect()];
    return scroller.scrollTop > 0 && outer.top <= inner.top && inner.bottom <= outer.bottom + 1;
}"""


def number(text):
    """The last one in the text."""
    return float(re.findall(NUMBER, text)[-1].replace("−", "-"))


def origin_of(url):
    return "http://" + urlsplit(url).netloc


def plain(text):
    return re.sub(DIRECTION_MARKS, "", text)


def darkness(holder):
    """How far from white each pixel of its canvas is."""
    return np.array(json.loads(holder.locator("canvas").evaluate(DARKNESS)))


def looks_like(drawn, weights):
    return np.corrcoef(drawn.ravel(), np.sqrt(weights).ravel())[0, 1] > 0.98


def texts_of(svg_path):
    return [plain(node.text) for node in ElementTree.parse(svg_path).findall(".//{*}text")]


def is_scrolled_to(node):
    """Whether the box that holds the node has to scroll to show it, and has done so."""
    return node.evaluate(IS_SCROLLED_TO)


class Visitor:
    def __init__(self, page):
        self.page = page
        self.alert = page.get_by_role("alert")
        self.notes = page.locator("#notes")
        self.results = page.locator(".results")
        self.origins = {origin_of(page.url)}
        self.has_own_page = False
        self.requests = []
        self.errors = []
        self.expected_failures = []  # Chromium itself logs each failed request: here go its status, or its net:: error
        self.listeners = {
            "request": lambda request: self.requests.append(request),
            "pageerror": lambda error: self.errors.append(str(error)),
            "console": lambda message: message.type == "error" and self.errors.append(message.text),
        }
        for event, listener in self.listeners.items():
            page.on(event, listener)

    def leave(self):
        """Hand the tab back, with no page that this test may have tampered with."""
        for event, listener in self.listeners.items():
            self.page.remove_listener(event, listener)
        if self.has_own_page:
            self.page.evaluate("sessionStorage.clear()")
            self.page.goto(BLANK)
        self.page.unroute_all(behavior="ignoreErrors")

    def check(self):
        """The page asked no other host, and logged no error."""
        assert {origin_of(request.url) for request in self.requests} <= self.origins
        for error in self.errors:
            assert error.startswith("Failed to load resource"), error
            assert any(str(refusal) in error for refusal in self.expected_failures), error

    # Acting

    def open(self, server, path="/", **state):
        """Load a page of this test's own."""
        self.has_own_page = True
        self.origins.add(server.url)
        if self.page.url != BLANK:
            self.page.goto(BLANK)  # or only the fragment would change
        self.page.goto(f"{server.url}{path}#{urlencode(state)}")
        self.settle()

    def follow(self, server, **state):
        """Follow a link, in the page that the last test left if it can. That takes a third of the time of `open`."""
        self.origins.add(server.url)
        self.page.evaluate("document.activeElement.blur(), scrollTo(0, 0)")
        self.page.goto(f"{server.url}/#{urlencode(state)}")
        self.settle()

    def settle(self):
        while not self.page.evaluate(IS_SETTLED):
            expect(self.page.locator("main")).to_have_attribute("aria-busy", "false")

    def await_overview(self):
        self.page.locator(".overview").scroll_into_view_if_needed()
        expect(self.page.locator(".overview .waiting")).to_have_count(0)
        self.settle()

    def press(self, name):
        self.button(name).click()
        self.settle()

    def type(self, label, text):
        self.field(label).fill(str(text))
        self.settle()

    def enter(self, label, value):
        self.field(label).fill(str(value))
        self.keys("Enter")

    def select(self, label, option):
        self.page.get_by_role("combobox", name=label).select_option(str(option))
        self.settle()

    def keys(self, *names):
        for name in names:
            self.page.keyboard.press(name)
            self.settle()

    def click_token(self, index, label="Tokens", **options):
        self.tokens(label).nth(index).click(**options)
        self.settle()

    def choose(self, option):
        self.page.get_by_role("radio", name=option, exact=True).check()
        self.settle()

    def back(self):
        self.page.go_back()
        self.settle()

    def focus_window(self):
        with self.page.expect_response("**/info"):
            self.page.evaluate("dispatchEvent(new Event('focus'))")

    def unlock(self, key=KEY):
        self.expected_failures.append(401)
        self.enter("API key", key)

    def save(self, button_name):
        with self.page.expect_download() as download:
            self.button(button_name).click()
        return download.value

    def save_body(self, folder):
        """Save the curl command's body under the name that the page gives it. Returns that name."""
        download = self.save(re.compile("Save request"))
        download.save_as(folder / download.suggested_filename)
        return download.suggested_filename

    def hold(self, pattern="**/encode"):
        """Keep such requests unanswered. Returns a function that lets them through."""
        held = []
        is_holding = True

        def intercept(route):
            if is_holding:
                held.append(route)
            else:
                route.continue_()

        def release():
            nonlocal is_holding
            is_holding = False
            for route in held:
                route.continue_()
            self.settle()

        self.page.route(pattern, intercept)
        return release

    def run_curl(self, folder=None, **variables):
        command = self.page.locator(".curl").inner_text()
        environment = os.environ | {"no_proxy": "*"} | variables
        return json.loads(subprocess.check_output(["sh", "-c", command], cwd=folder, env=environment))

    # Finding and reading

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def figure(self, name):
        return self.page.get_by_role("figure", name=name, exact=True)

    def group(self, name):
        return self.page.get_by_role("group", name=name, exact=True)

    def tokens(self, label="Tokens"):
        return self.group(label).get_by_role("button")

    def views(self):
        return self.page.get_by_role("navigation").get_by_role("button").all_inner_texts()

    def readout(self, name):
        return self.figure(name).locator(".readout")

    def value(self, name):
        """Of a map's chosen cell."""
        return number(self.readout(name).inner_text())

    def shading(self, label="Tokens"):
        titles = self.tokens(label).evaluate_all("all => all.map(one => one.title)")
        return [number(title) for title in titles]

    def arithmetic(self):
        names = self.page.locator(".arithmetic dt").all_inner_texts()
        values = self.page.locator(".arithmetic dt + dd").all_inner_texts()
        return dict(zip(names, map(number, values), strict=True))

    def ranking(self):
        """Each head's value by (layer, head), in the order shown."""
        values = {}
        for entry in self.group("Heads in order").get_by_role("button").all_inner_texts():
            layer, head = re.search(r"Layer (\d+), head (\d+)", entry).groups()
            values[int(layer), int(head)] = number(entry)
        return values

    def rows(self, label):
        rows = self.page.get_by_role("region", name=label).locator("tbody tr")
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")

    def bodies(self):
        return [request.post_data_json for request in self.requests if request.post_data]
