import os

import pytest

from tests.support.serving import error_of, in_process, live, refusal

KEY = "s3cret-key"


@pytest.fixture(scope="module")
def client(tiny_bundle):
    with in_process(tiny_bundle, api_key=KEY) as client:
        yield client


@pytest.mark.parametrize(
    "header", [None, "Bearer wrong", f"Bearer {KEY}x", f"Basic {KEY}", KEY, "Bearer", b"Bearer \xe9"]
)
def test_every_route_needs_the_key(client, header):
    paths = client.get("/openapi.json").json()["paths"]
    closed = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert {"/encode", "/decode", "/bias", "/tokenize", "/info", "/metrics", "/v1/models"} < {
        path for _, path in closed
    }
    for method, path in closed:
        assert paths[path][method]["security"]
        response = client.request(method, path, headers={"Authorization": header} if header else {})
        assert error_of(response, 401)["code"] == "invalid_api_key"
        assert response.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/health", "/openapi.json", "/", "/docs"])
def test_the_open_routes(client, path):
    assert client.get(path).status_code == 200


def test_a_key_read_from_a_file_works_and_is_never_shown(tiny_bundle):
    with live(tiny_bundle, env=os.environ | {"T5SERVE_API_KEY": f"{KEY}\r\n"}) as server:
        response = server.client.get("/info", headers={"Authorization": f"bearer {KEY}"})
        assert response.status_code == 200
        assert server.client.get("/info").status_code == 401
        assert KEY not in response.text + server.log.read_text()


def test_a_blank_key_does_not_open_the_server(tiny_bundle):
    assert "blank" in refusal("serve", tiny_bundle, "--api-key", " ", "--port", 0)


@pytest.mark.parametrize(
    ("key", "encoding"), [("voilà", "utf-8"), ("voilà", "latin-1"), ("Åsa", "utf-8"), ("鍵の全", "utf-8")]
)
def test_a_key_that_is_not_ascii_works_as_each_client_sends_it(tiny_bundle, key, encoding):
    with in_process(tiny_bundle, api_key=key) as client:
        header = f"Bearer {key}".encode(encoding)
        assert client.get("/info", headers={"Authorization": header}).status_code == 200
        error_of(client.get("/info", headers={"Authorization": header[:-1]}), 401)
