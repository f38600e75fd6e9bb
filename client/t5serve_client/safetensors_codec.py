"""Write and read the safetensors format without copying a tensor, for binary replies and the file job's outputs.

The safetensors library would copy each tensor twice while it holds the GIL, and writes metadata in any order.
"""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from t5serve_client.results import Tensor

# numpy has no bfloat16, so such a tensor is held as its bits, in uint16.
NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16, "I32": np.int32, "I64": np.int64}
TYPE_NAMES = {np.dtype(numpy_type): name for name, numpy_type in NUMPY_TYPES.items()}
LENGTH_BYTES = 8  # a file starts with its header's length


def pack(tensors: Mapping[str, Tensor], metadata_json: Sequence[bytes]) -> list[bytes | memoryview]:
    """A file's content, in pieces. `metadata_json` is a JSON object of strings, which may be in pieces too."""
    entries = []
    data = []
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        shape = ",".join(map(str, tensor.shape))
        entry = f'"dtype":"{TYPE_NAMES[tensor.dtype]}","shape":[{shape}],"data_offsets":[{start},{end}]'
        entries.append(f",{json.dumps(name)}:{{{entry}}}")
        data.append(tensor.ravel().view(np.uint8).data)
    header = [b'{"__metadata__":', *metadata_json, "".join(entries).encode(), b"}"]
    length = sum(map(len, header))
    padding = b" " * (-length % 8)  # aligns the data
    return [(length + len(padding)).to_bytes(LENGTH_BYTES, "little"), *header, padding, *data]


def unpack(content: bytes | memoryview) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, as views of `content`, and its metadata. Raises `ValueError` for what `pack` did not write."""
    content = memoryview(content)
    header_end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    header = json.loads(bytes(content[LENGTH_BYTES:header_end]))
    data = content[header_end:]
    tensors: dict[str, Tensor] = {}
    try:
        metadata = header.pop("__metadata__")
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            tensors[name] = np.frombuffer(data[start:end], NUMPY_TYPES[entry["dtype"]]).reshape(entry["shape"])
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("The safetensors header has an unexpected form.") from error
    return tensors, metadata
