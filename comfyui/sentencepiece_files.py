"""Find the SentencePiece model of a T5 whose tokenizer ComfyUI does not include, for ComfyUI and for --tokenizer."""

import hashlib
from pathlib import Path

import safetensors

from .local_server import file_version

TENSOR_NAME = "spiece_model"  # in an all-in-one file it has a prefix, such as text_encoders.


def extract_sentencepiece(source: Path, parent: Path) -> Path | None:
    """Save a file's model in a folder of its own, once for each version of the file. umT5's GGUF takes seconds."""
    folder = parent / hashlib.sha256(bytes(source)).hexdigest()[:16]
    saved, stamp = folder / "spiece.model", folder / "source_version"
    version = str(file_version(source))
    if saved.exists() and stamp.exists() and stamp.read_text() == version:
        return saved
    model = _read_sentencepiece(source)
    if model is None:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    saved.write_bytes(model)
    stamp.write_text(version)
    return saved


def _read_sentencepiece(path: Path) -> bytes | None:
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


def _read_gguf(path: Path) -> bytes | None:
    # Only a GGUF needs these, and so the packages gguf and protobuf.
    import gguf

    from t5serve_export.checkpoint.gguf_metadata import sentencepiece_model

    reader = gguf.GGUFReader(path)
    for tensor in reader.tensors:
        if tensor.name.endswith(TENSOR_NAME):
            return tensor.data.astype("uint8").tobytes()
    return sentencepiece_model(reader)
