"""The client of a t5serve server. The public names are those in `__all__`, and `TextEncoder`.

That one is left out because it needs torch, which `import *` must not. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from t5serve_client.client import Client
    from t5serve_client.errors import Error, ServerError
    from t5serve_client.results import BiasResult, DecodeResult, EncodeResult, RerankResult, TokenizeResult
    from t5serve_client.text_encoder import TextEncoder as TextEncoder

__all__ = [
    "BiasResult",
    "Client",
    "DecodeResult",
    "EncodeResult",
    "Error",
    "RerankResult",
    "ServerError",
    "TokenizeResult",
]

_MODULES = {
    "BiasResult": "results",
    "Client": "client",
    "DecodeResult": "results",
    "EncodeResult": "results",
    "Error": "errors",
    "RerankResult": "results",
    "ServerError": "errors",
    "TextEncoder": "text_encoder",
    "TokenizeResult": "results",
}


def __getattr__(name: str) -> object:
    """Import a name on first use: the server shares the errors, and sets numpy's threads before it imports numpy."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """Let a notebook complete the names before they are loaded."""
    return __all__
