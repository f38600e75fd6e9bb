"""Read the SentencePiece model of a T5 whose tokenizer ComfyUI does not include, and save it for the exporter."""

import hashlib
from pathlib import Path

import safetensors

TENSOR_NAME = "spiece_model"  # in an all-in-one file it has a prefix, such as text_encoders.


def read_sentencepiece(path: Path) -> bytes | None:
    """The model that a file is, or holds beside its weights."""
    if path.suffix == ".model":
        return path.read_bytes()
    if path.suffix == ".gguf":
        return _read_gguf(path)
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name.endswith(TENSOR_NAME):
                    return bytes(file.get_tensor(name).tobytes())
    return None


def save_sentencepiece(model: bytes, parent: Path) -> Path:
    """Save a model in a folder for --tokenizer. The same model gets the same folder, and so finds its cached bundle."""
    path = parent / hashlib.sha256(model).hexdigest()[:16] / "spiece.model"
    if not path.exists() or path.read_bytes() != model:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model)
    return path.parent


def _read_gguf(path: Path) -> bytes | None:
    # Only a GGUF needs these, and so the packages gguf and protobuf.
    import gguf

    from t5serve_export.checkpoint.gguf_metadata import sentencepiece_model

    reader = gguf.GGUFReader(path)
    for tensor in reader.tensors:
        if tensor.name.endswith(TENSOR_NAME):
            return tensor.data.astype("uint8").tobytes()
    return sentencepiece_model(reader)
