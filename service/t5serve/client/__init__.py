"""The Python client, and the methods that it shares with `Model`. It loads neither onnxruntime nor FastAPI."""
