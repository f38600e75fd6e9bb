"""The explorer and the API reference: static files that use nothing but the public API."""

import hashlib
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

STATIC = Path(__file__).parents[1] / "static"
SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")

# Not `mimetypes`: on Windows it reads the registry, which can call a script plain text.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

OWN_FILES_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With trusted types, assigning a string to innerHTML throws.
POLICY = f"{OWN_FILES_ONLY}; img-src 'self'; require-trusted-types-for 'script'"
# Swagger UI's icons are data: URLs, and it renders the schema's Markdown through innerHTML.
SWAGGER_POLICY = f"{OWN_FILES_ONLY}; img-src 'self' data:"


class StaticFile:
    """Read once at the start, so that no path from a request ever reaches the file system."""

    def __init__(self, path: Traversable, policy: str = POLICY) -> None:
        self._content = path.read_bytes()
        self._media_type = MEDIA_TYPES[Path(path.name).suffix]
        self._headers = {
            "etag": f'"{hashlib.sha256(self._content).hexdigest()[:16]}"',
            "cache-control": "no-cache",  # or a browser could mix the modules of two versions
            "content-security-policy": policy,
            "referrer-policy": "no-referrer",
            "x-content-type-options": "nosniff",
        }

    async def reply(self, request: Request) -> Response:
        if self._headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=self._headers)
        return Response(self._content, headers=self._headers, media_type=self._media_type)


def read_assets() -> dict[str, StaticFile]:
    """The scripts, styles and pictures, by their path under /static."""
    assets = {}
    for path in STATIC.rglob("*"):
        if path.suffix in (".css", ".js", ".svg"):
            assets[path.relative_to(STATIC).as_posix()] = StaticFile(path)
    swagger = resources.files("fastapi_swagger.resources")
    for name in SWAGGER_FILES:
        assets[f"swagger/{name}"] = StaticFile(swagger / name)
    return assets


def add_pages(app: FastAPI) -> None:
    explorer = StaticFile(STATIC / "explorer.html")
    reference = StaticFile(STATIC / "docs.html", SWAGGER_POLICY)
    assets = read_assets()

    async def asset(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in assets:
            raise HTTPException(404)
        return await assets[name].reply(request)

    app.add_route("/", explorer.reply, include_in_schema=False)
    app.add_route("/docs", reference.reply, include_in_schema=False)
    app.add_route("/static/{name:path}", asset, include_in_schema=False)
