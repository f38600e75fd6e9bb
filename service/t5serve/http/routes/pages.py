"""The explorer and the API reference: static files that use nothing but the public API."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

STATIC = Path(__file__).parents[1] / "static"

OWN_FILES_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With trusted types, assigning a string to innerHTML throws.
POLICY = f"{OWN_FILES_ONLY}; img-src 'self'; require-trusted-types-for 'script'"
# Swagger UI's icons are data: URLs, and it renders the schema's Markdown through innerHTML.
SWAGGER_POLICY = f"{OWN_FILES_ONLY}; img-src 'self' data:"


class Pages(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"  # or a browser could mix the modules of two versions
        response.headers["content-security-policy"] = SWAGGER_POLICY if path == "docs.html" else POLICY
        response.headers["referrer-policy"] = "same-origin"  # by which the server knows its own pages
        response.headers["x-content-type-options"] = "nosniff"
        return response


def add_pages(app: FastAPI) -> None:
    pages = Pages(directory=STATIC)

    async def explorer(request: Request) -> Response:
        return await pages.get_response("explorer.html", request.scope)

    async def reference(request: Request) -> Response:
        return await pages.get_response("docs.html", request.scope)

    app.add_route("/", explorer, include_in_schema=False)
    app.add_route("/docs", reference, include_in_schema=False)
    app.mount("/static/swagger", Pages(packages=[("fastapi_swagger", "resources")]))
    app.mount("/static", pages)
