"""A T5 encoder's per-token encodings, attention weights and position bias, in this process or from a server.

The public Python names are those in `__all__`. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from t5serve.client.client import Client
    from t5serve.client.connection import ServerError
    from t5serve.errors import Error
    from t5serve.model import Model
    from t5serve.results import BiasResult, DecodeResult, EncodeResult, RerankResult

__all__ = ["BiasResult", "Client", "DecodeResult", "EncodeResult", "Error", "Model", "RerankResult", "ServerError"]

_MODULES = {
    "BiasResult": "results",
    "Client": "client.client",
    "DecodeResult": "results",
    "EncodeResult": "results",
    "Error": "errors",
    "Model": "model",
    "RerankResult": "results",
    "ServerError": "client.connection",
}


def __getattr__(name: str) -> object:
    """Loaded on first use: a client needs no engine, and the server sets numpy's threads before it imports numpy."""
    if name not in _MODULES:
        raise AttributeError(f"module 't5serve' has no attribute {name!r}")
    return getattr(import_module(f"t5serve.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """So that a notebook completes the names before they are loaded."""
    return __all__
