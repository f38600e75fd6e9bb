"""Start the server: claim the port, load the model, warm it, and only then listen."""

import contextlib
import gc
import logging
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from t5serve.bundle.cache import find_bundle
from t5serve.bundle.source import Source
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.errors import SetupError
from t5serve.http.app import create_app
from t5serve.logs import configure_logging
from t5serve.runtime.probe import check_probe
from t5serve.runtime.provider import check_device
from t5serve.runtime.session import Session
from t5serve.settings import Settings

log = logging.getLogger("t5serve")

KEEP_ALIVE = 75  # seconds: longer than clients and load balancers keep a connection, so that they close it first


@contextlib.contextmanager
def open_app(settings: Settings) -> Iterator[FastAPI]:
    """The app, with its model loaded, checked and warm. Leaving the block finishes the accepted work."""
    bundle = find_bundle(settings.part(Source), settings.cache_dir)
    session = Session(bundle, settings.device, settings.threads)
    manifest = bundle.manifest
    if manifest.probe:
        check_probe(session, manifest.probe)
    log.info("Loaded %s (%s, %s, %d threads)", manifest.model, manifest.precision, session.provider, session.threads)
    with Engine(bundle, session, settings.part(Limits)) as engine:
        yield create_app(engine, settings.api_key.get_secret_value() if settings.api_key else None)


def serve(settings: Settings) -> None:
    configure_logging(settings.log_format)
    # What can fail at once comes before an export that may take minutes.
    check_device(settings.device, settings.precision)
    with _bind(settings.host, settings.port) as listener, open_app(settings) as app:
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_keep_alive=KEEP_ALIVE)
        config.load()
        gc.freeze()  # what start-up made stays for good, and a full collection need not walk it
        listener.listen(config.backlog)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        log.info("Serving at http://%s:%d", host, listener.getsockname()[1])
        # uvicorn finishes the requests in progress, then raises the signal that stopped it again.
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """A socket that is bound but not yet listening, and so refuses connections."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from None
    return listener
