"""Serve a T5 encoder's per-token encodings, attention weights and position bias over HTTP.

The public Python names are those in `__all__`. Every submodule is internal.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from t5serve.client import BiasResult, Client, DecodeResult, EncodeResult, ServerError

__all__ = ["BiasResult", "Client", "DecodeResult", "EncodeResult", "ServerError"]


def __getattr__(name: str) -> object:
    """Loaded on first use: the server needs no client, and must set numpy's threads before numpy is imported."""
    if name not in __all__:
        raise AttributeError(f"module 't5serve' has no attribute {name!r}")
    from t5serve import client

    return getattr(client, name)
