"""The Python client. It loads neither onnxruntime nor FastAPI."""

from t5serve.client.client import Client
from t5serve.client.connection import ServerError
from t5serve.client.results import BiasResult, DecodeResult, EncodeResult

__all__ = ["BiasResult", "Client", "DecodeResult", "EncodeResult", "ServerError"]
