"""Put the app together: routes, pages, and the middleware that every request passes."""

from collections.abc import Collection

from fastapi import FastAPI
from starlette.routing import Route

from t5serve.engine.engine import Engine
from t5serve.http import openapi
from t5serve.http.errors import add_error_handlers
from t5serve.http.middleware.auth import RequireKey
from t5serve.http.middleware.sites import RefuseOtherSites
from t5serve.http.middleware.tracking import TrackRequests
from t5serve.http.routes.model import add_model_routes
from t5serve.http.routes.openai import add_openai_routes
from t5serve.http.routes.pages import add_pages
from t5serve.http.routes.rerank import add_rerank_routes
from t5serve.http.routes.status import add_status_routes
from t5serve.http.routes.tei import add_tei_routes
from t5serve.http.routes.tokenize import add_tokenize_route


def create_app(engine: Engine, api_key: str | None = None, allowed_hosts: Collection[str] = ()) -> FastAPI:
    app = FastAPI(
        title="t5serve",
        version=engine.info.version,
        summary="A T5 encoder's per-token encodings, attention weights and position bias.",
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.engine = engine
    add_error_handlers(app)
    add_model_routes(app, engine)
    add_tokenize_route(app, engine)
    add_openai_routes(app, engine)
    add_rerank_routes(app, engine)
    add_tei_routes(app, engine)
    add_status_routes(app, engine)
    add_pages(app)

    # From the inside out.
    if api_key is None:
        app.add_middleware(RefuseOtherSites, allowed_hosts=allowed_hosts)
    else:
        app.add_middleware(RequireKey, key=api_key)
        openapi.declare_key(app)
    routes = {route.path for route in app.routes if isinstance(route, Route)}
    app.add_middleware(TrackRequests, engine=engine, routes=routes)
    return app
