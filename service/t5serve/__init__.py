"""A T5 encoder's per-token encodings, attention weights and position bias, in this process or from a server.

The public Python names are those in `__all__`, and `TextEncoder`. That one is left out because it needs torch, which
`import *` must not. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from t5serve.model import Model
    from t5serve_client import (
        BiasResult,
        Client,
        DecodeResult,
        EncodeResult,
        Error,
        RerankResult,
        ServerError,
        TokenizeResult,
    )
    from t5serve_client import TextEncoder as TextEncoder

    __version__: str

__all__ = [
    "BiasResult",
    "Client",
    "DecodeResult",
    "EncodeResult",
    "Error",
    "Model",
    "RerankResult",
    "ServerError",
    "TokenizeResult",
]


def __getattr__(name: str) -> object:
    """Import a name on first use: a client needs no engine, and the server sets numpy's threads before it loads."""
    if name == "__version__":
        return import_module("importlib.metadata").version("t5serve")
    if name not in (*__all__, "TextEncoder"):
        raise AttributeError(f"module 't5serve' has no attribute {name!r}")
    return getattr(import_module("t5serve.model" if name == "Model" else "t5serve_client"), name)


def __dir__() -> list[str]:
    """Let a notebook complete the names before they are loaded."""
    return __all__
