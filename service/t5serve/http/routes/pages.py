"""The explorer and the API reference: static files that use nothing but the public API."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

STATIC = Path(__file__).parents[1] / "static"

# Not `mimetypes`: on Windows it reads the registry, which can call a script plain text, and browsers refuse that.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # assigning a string to innerHTML throws
]
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # or a browser could mix the modules of two versions after an upgrade
}


class File:
    def __init__(self, path: Path) -> None:
        self._content, self._media_type = path.read_bytes(), MEDIA_TYPES[path.suffix]
        self._etag = f'"{hashlib.sha256(self._content).hexdigest()[:16]}"'

    async def reply(self, request: Request) -> Response:
        headers = HEADERS | {"etag": self._etag}
        if self._etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(self._content, headers=headers, media_type=self._media_type)


def add_pages(app: FastAPI) -> None:
    # Read once, so that no path from a request ever reaches the file system.
    assets = {
        path.relative_to(STATIC).as_posix(): File(path)
        for path in STATIC.rglob("*")
        if path.suffix in MEDIA_TYPES.keys() - {".html"}
    }

    async def asset(request: Request) -> Response:
        if (file := assets.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        return await file.reply(request)

    app.add_route("/", File(STATIC / "explorer.html").reply, include_in_schema=False)
    app.add_route("/docs", File(STATIC / "reference.html").reply, include_in_schema=False)
    app.add_route("/static/{name:path}", asset, include_in_schema=False)
