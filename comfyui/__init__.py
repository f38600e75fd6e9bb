"""A ComfyUI custom node whose T5 runs in t5serve. Its manual is docs/diffusion.md in t5serve's repository."""

import sys
from pathlib import Path

# The node imports t5serve's client, and one module of its exporter: from pack.py's copy, or else from the repository.
NODE = Path(__file__).resolve().parent
SOURCES = NODE / "vendor" if (NODE / "vendor").exists() else NODE.parent
sys.path[:0] = [str(SOURCES / "client"), str(SOURCES / "export")]

from .loader import T5ServeLoader  # noqa: E402

NODE_CLASS_MAPPINGS = {"T5ServeLoader": T5ServeLoader}
NODE_DISPLAY_NAME_MAPPINGS = {"T5ServeLoader": "Load CLIP (t5serve)"}
