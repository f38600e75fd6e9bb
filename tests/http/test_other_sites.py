"""A server with no key refuses other sites' pages, and nobody else. tests/explorer has the same with a real browser."""

import pytest

from t5serve.errors import SetupError
from t5serve.flags import parse
from t5serve.server import open_app
from t5serve.settings import Settings
from tests.support.serving import client_of, error_of, in_process

BROWSER = {"Accept-Language": "en-US,en;q=0.9", "User-Agent": "Mozilla/5.0"}
NODE = {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}


@pytest.fixture(scope="module")
def keyless(tiny_bundle):
    with in_process(tiny_bundle, allowed_hosts=["t5.example.com"]) as client:
        yield client


def post(client, headers):
    return client.post("/encode", json={"text": "the cat"}, headers=headers)


def page(origin, host, site=None):
    """What a browser sends with a page's POST. It adds Sec-Fetch-Site only for HTTPS and for loopback."""
    return BROWSER | {"Origin": origin, "Host": host} | ({"Sec-Fetch-Site": site} if site else {})


@pytest.mark.parametrize(
    "headers",
    [
        page("https://evil.example", "localhost:8000", "cross-site"),
        page("http://localhost:3000", "localhost:8000", "same-site"),
        page("http://evil.example", "192.168.1.5:8000"),
        page("null", "192.168.1.5:8000"),
        page("http://evil.example:8000", "evil.example:8000"),
        page("http://127.0.0.1.evil.example", "127.0.0.1.evil.example"),
        page("http://t5.example.com.evil.example", "t5.example.com.evil.example"),
        page("http://evil.example", "t5.example.com"),
        {"Origin": "http://evil.example", "Host": "evil.example"},
    ],
    ids=lambda headers: f"{headers['Origin']} to {headers['Host']}",
)
def test_another_sites_page_is_refused(keyless, headers):
    error = error_of(post(keyless, headers), 403)

    assert error["code"] == "foreign_site"
    assert "--allowed-hosts" in error["message"]


@pytest.mark.parametrize("path", ["/info", "/metrics", "/bias?length=2", "/v1/models"])
def test_a_rebound_page_and_an_embedded_picture_read_nothing(keyless, path):
    error_of(keyless.get(path, headers=BROWSER | {"Host": "evil.example:8000"}), 403)
    error_of(keyless.get(path, headers=BROWSER | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}), 403)


@pytest.mark.parametrize(
    "headers",
    [
        page("http://localhost:8000", "localhost:8000", "same-origin"),
        page("http://t5.localhost", "t5.localhost", "same-origin"),
        page("http://[::1]:8000", "[::1]:8000"),
        page("http://192.168.1.5:8000", "192.168.1.5:8000"),
        page("http://gpubox:8000", "gpubox:8000"),
        page("https://t5.example.com", "t5.example.com", "same-origin"),
        page("http://t5.example.com:8080", "127.0.0.1:8000"),  # a proxy that replaces Host
        page("https://notebook.example.org", "localhost:8000", "same-origin"),
    ],
    ids=lambda headers: f"{headers['Origin']} to {headers['Host']}",
)
def test_the_servers_own_page_is_served(keyless, headers):
    assert post(keyless, headers).status_code == 200


@pytest.mark.parametrize("headers", [{}, NODE], ids=["curl", "node"])
@pytest.mark.parametrize("host", ["cuda:8000", "t5serve.default.svc.cluster.local", "gpu.example.org"])
def test_other_programs_may_use_any_name(keyless, host, headers):
    assert post(keyless, headers | {"Host": host}).status_code == 200
    assert keyless.get("/info", headers=headers | {"Host": host}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Referer": "http://evil.example/"}, 403),
        ({"Referer": "http://192.168.1.5:3000/"}, 403),
        ({"Referer": "http://evil.example/192.168.1.5:8000"}, 403),
        ({}, 403),  # <img referrerpolicy="no-referrer">
        ({"Referer": "http://192.168.1.5:8000/docs"}, 200),
        ({"Referer": "http://t5.example.com/"}, 200),
        ({"Referer": "http://wiki.example/", "Upgrade-Insecure-Requests": "1"}, 200),  # a link
        ({"User-Agent": "MyApp/1 CFNetwork/1494"}, 200),  # Apple's HTTP library sends Accept-Language too
    ],
    ids=str,
)
def test_a_get_over_plain_http_is_judged_by_its_referer(keyless, headers, status):
    response = keyless.get("/bias", headers=BROWSER | {"Host": "192.168.1.5:8000"} | headers)

    assert response.status_code == status


def test_links_and_health_checks_work_from_anywhere(keyless):
    link = BROWSER | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert keyless.get("/info", headers=link).status_code == 200
    assert keyless.get("/health", headers=BROWSER | {"Host": "gpu.example.org"}).status_code == 200


def test_a_server_on_every_address_refuses_them_too_as_in_a_container(tiny_bundle):
    with open_app(Settings(model=str(tiny_bundle), host="0.0.0.0")) as app, client_of(app) as client:
        error_of(post(client, page("http://evil.example:8000", "evil.example:8000")), 403)
        assert post(client, page("http://localhost:8000", "localhost:8000")).status_code == 200


def test_with_a_key_any_name_is_served(tiny_bundle):
    headers = page("http://gpu.example.org", "gpu.example.org")
    with in_process(tiny_bundle, api_key="sesame") as client:
        assert post(client, headers | {"Authorization": "Bearer sesame"}).status_code == 200
        error_of(post(client, headers), 401)


@pytest.mark.parametrize("typed", ["a.example,b.example", " https://A.example/ , b.example:8443,"])
def test_allowed_hosts_as_people_type_them(monkeypatch, typed):
    monkeypatch.setenv("T5SERVE_ALLOWED_HOSTS", typed)

    assert Settings().allowed_hosts == ["a.example", "b.example"]


@pytest.mark.parametrize("typed", ["*", "*.example.com", "a.example b.example"])
def test_what_is_no_hosts_name_is_refused(typed):
    with pytest.raises(SetupError, match=r"--allowed-hosts cannot be .* separated by commas"):
        parse(Settings, {"allowed_hosts": typed})
