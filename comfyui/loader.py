"""The node, Load CLIP (t5serve): its inputs, the files that they name, and the server for its T5."""

import math
import shlex
from pathlib import Path
from typing import Any

import folder_paths

from t5serve_client import Error

from . import local_server
from .clip_builder import build_clip, check_other_encoders
from .clip_types import CLIP_TYPES, comfyui_file
from .local_server import LocalServer, file_version
from .remote_clip import RemoteClip
from .remote_server import RemoteServer, served_fingerprint
from .remote_t5 import check_model
from .sentencepiece_files import extract_sentencepiece
from .ui import run_cancellable

NONE = "none"
TOOLTIPS = {
    "url": "A t5serve server that you have started. It is not used if t5_name is set.",
    "clip_name": "Another of the type's encoders, such as clip_l. ComfyUI runs it.",
    "tokenizer": "For wan, ace and hunyuan_dit, unless t5_name holds it: a spiece.model, or a T5 file that holds one.",
    "skip_t5_loras": "Leave out the parts of LoRAs that change the T5, as when the server has merged them.",
    "t5_name": "Your T5's file. The node runs it in t5serve, on the CPU. The first prompt converts it, for minutes.",
    "precision": "For t5_name. int8 is the smallest, and fp32 is exact.",
}


class T5ServeLoader:
    DESCRIPTION = "A CLIP whose T5 runs in t5serve: from a file on this machine, or on a server."
    CATEGORY = "advanced/loaders"
    RETURN_TYPES = ("CLIP",)
    FUNCTION = "load_clip"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        """A saved workflow holds these values by position, so new inputs go last."""
        clip_name = ([NONE, *folder_paths.get_filename_list("text_encoders")], {"tooltip": TOOLTIPS["clip_name"]})
        t5_files = _list_files(".safetensors", ".gguf")
        return {
            "required": {
                "url": ("STRING", {"default": "http://127.0.0.1:8000", "tooltip": TOOLTIPS["url"]}),
                "type": (list(CLIP_TYPES),),
            },
            "optional": {
                "clip_name1": clip_name,
                "clip_name2": clip_name,
                "clip_name3": clip_name,
                "tokenizer": ([NONE, *_list_files(".model"), *t5_files], {"tooltip": TOOLTIPS["tokenizer"]}),
                "skip_t5_loras": ("BOOLEAN", {"default": False, "tooltip": TOOLTIPS["skip_t5_loras"]}),
                "t5_name": ([NONE, *t5_files], {"tooltip": TOOLTIPS["t5_name"]}),
                "precision": (["int8", "bf16", "fp32"], {"tooltip": TOOLTIPS["precision"]}),
            },
        }

    @classmethod
    def IS_CHANGED(cls, url: str | None = None, t5_name: str | None = NONE, **_: Any) -> object:
        """Identify the T5's weights. ComfyUI reuses its conditioning while this stays the same."""
        if t5_name == NONE and url is not None:
            return served_fingerprint(url)
        if t5_name != NONE and t5_name is not None:
            return file_version(_path_of(t5_name))
        return math.nan  # the input comes from another node, which has not run yet

    def load_clip(
        self,
        url: str,
        type: str,
        clip_name1: str = NONE,
        clip_name2: str = NONE,
        clip_name3: str = NONE,
        tokenizer: str = NONE,
        skip_t5_loras: bool = False,
        t5_name: str = NONE,
        precision: str = "int8",
    ) -> tuple[RemoteClip]:
        t5 = CLIP_TYPES[type].t5
        other_paths = [_path_of(name) for name in (clip_name1, clip_name2, clip_name3) if name != NONE]
        check_other_encoders(type, other_paths)

        if t5.tokenizer_folder is None:
            sentencepiece = _find_sentencepiece(type, t5_name if tokenizer == NONE else tokenizer)
            tokenizer_folder = sentencepiece.parent
        else:
            sentencepiece = None
            tokenizer_folder = comfyui_file(t5.tokenizer_folder)

        server: LocalServer | RemoteServer
        if t5_name == NONE:
            local_server.stop()
            server = RemoteServer(url, f"t5serve serve T5_FILE --tokenizer {shlex.quote(str(tokenizer_folder))}")
        else:
            server = LocalServer(_path_of(t5_name), tokenizer_folder, precision)
            check_model(server.info(), t5.read_config())

        clip = build_clip(type, other_paths, sentencepiece, server)
        return (RemoteClip(clip, t5.name, skip_t5_loras),)


def _find_sentencepiece(type: str, name: str) -> Path:
    parent = Path(folder_paths.get_user_directory(), "t5serve").absolute()
    model = None if name == NONE else run_cancellable(lambda: extract_sentencepiece(_path_of(name), parent))
    if model is None:
        raise Error(
            f"The type {type} needs its T5's tokenizer, which ComfyUI does not include. Put the model's spiece.model, "
            "or a T5 file that holds it, in models/text_encoders, and choose that as tokenizer."
        )
    return model


def _list_files(*suffixes: str) -> list[str]:
    """List files in models/text_encoders. ComfyUI's own list leaves out GGUFs and SentencePiece models."""
    names: set[str] = set()
    for folder in folder_paths.get_folder_paths("text_encoders"):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        names.update(name for name in files if name.endswith(suffixes))
    return sorted(names)


def _path_of(name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise("text_encoders", name)).absolute()
