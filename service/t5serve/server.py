"""Start the server: claim the port, load the model, and only then listen."""

import contextlib
import gc
import logging
import socket
import sys
from collections.abc import Iterator

from fastapi import FastAPI

from t5serve.engine.limits import Limits
from t5serve.errors import SetupError
from t5serve.http.app import create_app
from t5serve.http.connections import DrainingServer
from t5serve.loader import open_engine
from t5serve.logs import configure_logging
from t5serve.settings import Settings

log = logging.getLogger("t5serve")


@contextlib.contextmanager
def open_app(settings: Settings) -> Iterator[FastAPI]:
    """Load the model and make the app. Leaving the block finishes the accepted work."""
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    with open_engine(settings, settings.part(Limits)) as engine:
        yield create_app(engine, api_key, settings.allowed_hosts)


def serve(settings: Settings) -> None:
    configure_logging(settings.log_format)
    with _claim_port(settings) as listener, open_app(settings) as app:
        server = DrainingServer(app, is_alive=lambda: app.state.engine.alive)
        gc.freeze()  # what start-up made stays for good, and a full collection need not walk it
        sys.setswitchinterval(0.001)  # the event loop needs the GIL many times for one request
        with _explain_port_errors(settings):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the next server to start
            listener.listen(server.config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving at http://%s:%d", host, listener.getsockname()[1])
        # uvicorn finishes the requests in progress, then raises the signal that stopped it again.
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])
        if not app.state.engine.alive:
            raise SetupError("Inference has died, so the server has stopped. The log has the cause.")


@contextlib.contextmanager
def _claim_port(settings: Settings) -> Iterator[socket.socket]:
    """A socket that is bound but not yet listening, and so refuses connections.

    SO_REUSEADDR lets a server start while its predecessor's connections linger, but it also lets two servers bind
    one port. So it is used only where a plain bind fails; then the later of two is refused when it listens.
    """
    address = (settings.host, settings.port)
    with socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET) as listener:
        with _explain_port_errors(settings):
            try:
                listener.bind(address)
            except OSError:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(address)
        yield listener


@contextlib.contextmanager
def _explain_port_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
