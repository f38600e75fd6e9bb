"""The pages for a browser."""

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("openapi.json")
