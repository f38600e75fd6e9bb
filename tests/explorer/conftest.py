"""Headless Chromium, the servers that most tests share, and a visitor who checks the console and the requests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.explorer.hosting import hosted
from tests.explorer.visitor import KEY, Visitor
from tests.support.checkpoints import T5_SMALL
from tests.support.serving import live

TIMEOUT_MS = 60_000


# Playwright keeps an event loop running in this thread, which would break other packages' asyncio.run.
@pytest.fixture(scope="package")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("The browser tests need chromium on PATH.")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="package")
def tab(chromium):
    """The tests share it, since a new one costs as much as a short test."""
    with chromium.new_page() as page:
        page.set_default_timeout(TIMEOUT_MS)
        yield page


@pytest.fixture
def visitor(tab):
    tab.set_viewport_size({"width": 1280, "height": 1000})
    tab.emulate_media(color_scheme="light")
    visitor = Visitor(tab)
    yield visitor
    visitor.leave()
    visitor.check()


@pytest.fixture(scope="package")
def t5(bundle_of):
    """t5-small with its decoder."""
    with live(bundle_of(T5_SMALL, decoder=True)) as server:
        yield server


@pytest.fixture(scope="package")
def locked(tiny_bundle):
    """A tiny model behind a key, with low limits."""
    with hosted(tiny_bundle, api_key=KEY, max_length=64, max_response_bytes=40_000) as server:
        yield server


@pytest.fixture
def restartable(tiny_bundle):
    """A tiny model, until the test calls `serve`."""
    with hosted(tiny_bundle) as server:
        yield server
