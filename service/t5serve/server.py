"""Start the server: claim the port, load the model, warm it, and only then listen."""

import contextlib
import logging
import socket

import uvicorn

from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.errors import SetupError
from t5serve.http.app import create_app
from t5serve.runtime.probe import check_probe
from t5serve.runtime.provider import check_device
from t5serve.runtime.session import Session
from t5serve.settings import Settings
from t5serve.source import Source
from t5serve.store import find_bundle

log = logging.getLogger("t5serve")


def serve(settings: Settings) -> None:
    # What can fail at once comes before an export that may take minutes.
    check_device(settings.device, settings.precision)
    with _bind(settings.host, settings.port) as listener:
        bundle = find_bundle(settings.part(Source), settings.cache_dir)
        session = Session(bundle, settings.device, settings.threads)
        if bundle.manifest.probe:
            check_probe(session, bundle.manifest.probe)
        with Engine(bundle, session, settings.part(Limits)) as engine:
            config = uvicorn.Config(create_app(engine), log_level="warning", access_log=False, ws="none")
            config.load()
            listener.listen(config.backlog)
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            log.info(
                "Serving %s (%s, %s, %d threads) at http://%s:%d",
                *(bundle.manifest.model, bundle.manifest.precision, session.provider, session.threads),
                *(host, listener.getsockname()[1]),
            )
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
