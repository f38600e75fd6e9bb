"""The server as a Ray Serve application: `serve run ray-serve.yaml`.

Each replica is the whole app, with its own model and queue. Routing, scaling and restarts are Ray's.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from t5serve.logs import configure_logging
from t5serve.server import open_app
from t5serve.settings import Settings, refuse_unknown_variables


def build(options: dict[str, Any]) -> serve.Application:
    """Build the application. `options` are the settings, spelled `max_length`, and override T5SERVE_ variables."""
    refuse_unknown_variables()
    Settings(**options)  # a mistake fails here, once, and not in every replica
    application: serve.Application = serve.deployment(serve.ingress()(Replica), name="encoder").bind(options)
    return application


def within_share(settings: Settings, resources: Mapping[str, float]) -> Settings:
    """Keep a replica to what Ray has reserved for it. Ray only counts CPUs: it does not confine a process to them."""
    device = settings.device
    if device == "auto":  # a replica that holds a GPU must fail rather than run on the CPU
        device = "cuda" if resources.get("GPU") else "cpu"
    threads = settings.threads or max(1, math.floor(resources.get("CPU", 0)))
    return settings.model_copy(update={"device": device, "threads": threads})


class LeaveRequestIdToRay:
    """Removes X-Request-Id from replies. Ray's proxy gives each request an id, and sets that header itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                del MutableHeaders(scope=message)["x-request-id"]
            await send(message)

        await self._app(scope, receive, send_without_id)


class Replica:
    def __init__(self, options: dict[str, Any]) -> None:
        self._open = ExitStack()
        refuse_unknown_variables()  # each node has its own
        resources = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        settings = within_share(Settings(**options), resources)
        configure_logging(settings.log_format)
        self._app = self._open.enter_context(open_app(settings))
        self._app.add_middleware(LeaveRequestIdToRay)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Raise if inference has stopped, so that Ray replaces the replica."""
        if not self._app.state.engine.alive:
            raise RuntimeError("Inference has stopped.")

    def __del__(self) -> None:
        """Close the engine. Ray calls this once the replica's requests have drained."""
        self._open.close()
