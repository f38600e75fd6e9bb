"""The routes about the server itself: /info, /health and /metrics."""

import prometheus_client
from fastapi import FastAPI, Response

from t5serve.engine.engine import Engine
from t5serve.engine.queue.workers import stopped_error
from t5serve.http import openapi, schemas
from t5serve.http.routes.tei import ServerInfo, server_info

PROMETHEUS_TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}


def add_status_routes(app: FastAPI, engine: Engine) -> None:
    @app.get("/info", responses=openapi.replies(401))
    async def info() -> ServerInfo:
        """The model, the device, the limits, and the error that the export measured."""
        return server_info(engine.info)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses=openapi.replies(503))
    async def health() -> schemas.Health:
        """200 as long as inference is alive, however busy it is."""
        if not engine.alive:
            raise stopped_error()
        return schemas.Health(status="ok")

    @app.get("/metrics", response_class=Response, responses=openapi.replies(401) | {200: PROMETHEUS_TEXT})
    async def metrics() -> Response:
        """Prometheus text."""
        text = prometheus_client.generate_latest(engine.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
