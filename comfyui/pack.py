"""Copy the node and the parts of t5serve that it imports into one folder, which ComfyUI can load."""

import argparse
import shutil
from pathlib import Path

NODE = Path(__file__).resolve().parent
CLIENT = "client/t5serve_client"
GGUF_METADATA = "export/t5serve_export/checkpoint/gguf_metadata.py"


def pack(folder: Path) -> None:
    vendor = folder / "vendor"
    ignore = shutil.ignore_patterns("__pycache__", "pack.py")
    shutil.copytree(NODE, folder, ignore=ignore, dirs_exist_ok=True)
    shutil.copytree(NODE.parent / CLIENT, vendor / CLIENT, ignore=ignore, dirs_exist_ok=True)
    (vendor / GGUF_METADATA).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(NODE.parent / GGUF_METADATA, vendor / GGUF_METADATA)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Such as ComfyUI/custom_nodes/t5serve.")
    folder = parser.parse_args().folder.expanduser()
    if folder.resolve().is_relative_to(NODE):
        parser.error(f"{folder} leads into the node's source. If it is a link, remove the link first.")
    if folder.exists() and any(folder.iterdir()) and not (folder / "vendor" / CLIENT).is_dir():
        parser.error(f"{folder} holds other files. Name a new folder, such as {folder / 't5serve'}.")
    pack(folder)
    print(f"Wrote {folder}. With ComfyUI's Python, run: python -m pip install -r {folder / 'requirements.txt'}")
