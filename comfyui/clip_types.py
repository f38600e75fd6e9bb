"""The node's types: which T5 each has in ComfyUI, and how many other encoders."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.text_encoders.t5


@dataclass(frozen=True)
class T5Variant:
    name: str  # ComfyUI's, for the encoder within a CLIP
    config_file: str
    tokenizer_folder: str | None  # None if ComfyUI does not include the tokenizer

    def read_config(self) -> dict[str, Any]:
        return dict(json.loads(comfyui_file(self.config_file).read_text()))


@dataclass(frozen=True)
class ClipType:
    t5: T5Variant
    # With any other number of files, ComfyUI would silently build another type.
    num_other_encoders: tuple[int, ...] = (0,)


T5_XXL = T5Variant("t5xxl", "t5_config_xxl.json", "t5_tokenizer")
GLYPH_BYT5 = T5Variant("byt5_small", "byt5_config_small_glyph.json", "byt5_tokenizer")
CLIP_TYPES = {
    "flux": ClipType(T5_XXL, (1,)),
    "sd3": ClipType(T5_XXL, (0, 1, 2)),
    "wan": ClipType(T5Variant("umt5xxl", "umt5_config_xxl.json", None)),
    "chroma": ClipType(T5_XXL),
    "pixart": ClipType(T5_XXL),
    "ltxv": ClipType(T5_XXL),
    "mochi": ClipType(T5_XXL),
    "cogvideox": ClipType(T5_XXL),
    "hidream": ClipType(T5_XXL, (0, 1, 3)),
    "cosmos": ClipType(T5Variant("t5xxl", "t5_old_config_xxl.json", "t5_tokenizer")),
    "auraflow": ClipType(T5Variant("pile_t5xl", "t5_pile_config_xl.json", "t5_pile_tokenizer")),
    "stable_audio": ClipType(T5Variant("t5base", "t5_config_base.json", "t5_tokenizer")),
    "ace": ClipType(T5Variant("umt5base", "umt5_config_base.json", None)),
    "hunyuan_dit": ClipType(T5Variant("mt5xl", "mt5_config_xl.json", None), (1,)),
    "hunyuan_image": ClipType(GLYPH_BYT5, (1,)),
    "hunyuan_video_15": ClipType(GLYPH_BYT5, (1,)),
}


def comfyui_file(name: str) -> Path:
    """The path of a config or a tokenizer that ComfyUI includes."""
    return Path(comfy.text_encoders.t5.__file__).resolve().with_name(name)
