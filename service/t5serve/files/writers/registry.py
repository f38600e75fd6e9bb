"""Choose the writer by OUTPUT's name, and refuse at once what none could write."""

from pathlib import Path

from t5serve.errors import SetupError
from t5serve.files.writers.folder import FolderWriter
from t5serve.files.writers.writer import Writer

# Those who write these mean a file, and would not expect a folder of that name.
OTHER_FORMATS = (".arrow", ".csv", ".gz", ".json", ".jsonl", ".npy", ".npz", ".pkl", ".pt", ".safetensors", ".tsv")


def writer_class_for(output: Path, dtype: str | None) -> type[Writer]:
    suffix = output.suffix.lower()
    if suffix in OTHER_FORMATS:
        raise SetupError(f"--output cannot be a {suffix} file. Name a .parquet file, a .h5 file or a folder.")
    if output.is_mount():
        raise SetupError(f"{output} is a mount point, which cannot be renamed onto. Name a folder inside it.")
    if suffix not in (".parquet", ".h5", ".hdf5"):
        if output.exists() and not output.is_dir():
            raise SetupError(f"{output} exists, and is not a folder. Move it, or choose another --output.")
        return FolderWriter

    if output.exists() and not output.is_file():
        raise SetupError(f"{output} exists, and is not a file. Move it, or choose another --output.")
    if dtype == "bfloat16":
        raise SetupError(f"A {suffix} file cannot hold bfloat16. Use --dtype float16, or write to a folder.")
    # Each library is slow to load.
    if suffix == ".parquet":
        from t5serve.files.writers.parquet import ParquetWriter

        return ParquetWriter
    from t5serve.files.writers.hdf5 import Hdf5Writer

    return Hdf5Writer
