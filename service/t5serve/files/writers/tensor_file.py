"""One result as a safetensors file."""

import orjson

from t5serve.files.results import Labels, StoredResult, Tensors, labels_as_text
from t5serve_client import safetensors_codec


def pack(result: StoredResult) -> list[bytes | memoryview]:
    # The widest type goes first, so that each tensor is aligned.
    tensors = sorted(result.output.tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    return safetensors_codec.pack(dict(tensors), [orjson.dumps(labels_as_text(result.labels()))])


def unpack(content: bytes) -> tuple[Labels, Tensors]:
    """Raises `ValueError` unless the content is a safetensors file, and nothing more."""
    tensors, labels = safetensors_codec.unpack(content)
    header_end = safetensors_codec.LENGTH_BYTES + int.from_bytes(content[: safetensors_codec.LENGTH_BYTES], "little")
    if not isinstance(labels, dict) or len(content) != header_end + sum(tensor.nbytes for tensor in tensors.values()):
        raise ValueError("The file holds more than its labels and tensors.")
    return labels, tensors
