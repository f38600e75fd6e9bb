"""Have ComfyUI build a type's text encoders with an empty T5, and put a `RemoteT5` in its place."""

import inspect
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders.hydit import HyditModel, HyditTokenizer
from comfy.text_encoders.t5 import T5

from t5serve_client import Error

from .clip_types import CLIP_TYPES
from .remote_t5 import SMALLEST_SIZES, RemoteT5, Server

StateDict = dict[str, torch.Tensor]

EMPTY_T5 = SMALLEST_SIZES | {"num_layers": 0}
T5_MARKER_KEY = "encoder.block.0.layer.0.SelfAttention.k.weight"


def check_other_encoders(type: str, paths: list[Path]) -> None:
    """Refuse a type or files that ComfyUI would build something else from."""
    if type != "auraflow" and not hasattr(comfy.sd.CLIPType, type.upper()):
        raise Error(f"This version of ComfyUI does not have the type {type}. Update ComfyUI.")
    counts = CLIP_TYPES[type].num_other_encoders
    if len(paths) not in counts:
        allowed = " or ".join(map(str, counts))
        raise Error(f"The type {type} takes {allowed} of the clip_name files beside its T5, and {len(paths)} are set.")
    for path in paths:
        if T5_MARKER_KEY in _read_encoder(path):
            raise Error(
                f"{path.name} is a T5. Choose it as t5_name, and another encoder, such as clip_l, as clip_name."
            )


def build_clip(type: str, other_paths: list[Path], sentencepiece: Path | None, server: Server, **options: Any) -> Any:
    """Return a `comfy.sd.CLIP`. `options` are for ComfyUI's loader."""
    t5 = CLIP_TYPES[type].t5
    config = t5.read_config()

    # ComfyUI recognizes a T5 by its weights' names and shapes, and loads only the few that the empty one has.
    t5_weights = T5(config, None, "meta", torch.nn).state_dict()
    t5_weights |= T5(config | EMPTY_T5, None, "cpu", torch.nn).state_dict()
    if sentencepiece is not None:
        t5_weights["spiece_model"] = torch.frombuffer(bytearray(sentencepiece.read_bytes()), dtype=torch.uint8)
    # ComfyUI looks up changes to a config by the encoder's name, which is empty for ACE's and Hunyuan's ByT5.
    model_options = {f"{name}_model_config": EMPTY_T5 for name in (t5.name, "")}
    clip = _load_clip(type, [*map(_read_encoder, other_paths), t5_weights], model_options=model_options, **options)

    encoder = getattr(clip.cond_stage_model, t5.name)
    tokenizers = {getattr(part, "embedding_key", None): part for part in vars(clip.tokenizer).values()}
    encoder.transformer = RemoteT5(server, config, tokenizers[t5.name].inv_vocab, encoder.zero_out_masked)
    encoder.num_layers = config["num_layers"]

    # Under DynamicVRAM, Set CLIP Hooks asks for the encoders to be built again without it.
    def rebuild_patcher(**options: Any) -> Any:
        return build_clip(type, other_paths, sentencepiece, server, **options).patcher

    clip.patcher.cached_patcher_init = (rebuild_patcher, ())
    return clip


def _load_clip(type: str, state_dicts: list[StateDict], **options: Any) -> Any:
    embeddings = folder_paths.get_folder_paths("embeddings")
    if type != "hunyuan_dit":
        clip_type = getattr(comfy.sd.CLIPType, type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
        return comfy.sd.load_text_encoder_state_dicts(state_dicts, embeddings, clip_type, **options)

    # That function does not hand HunyuanDiT its tokenizer.
    tokenizer_data = {"mt5xl.spiece_model": state_dicts[-1]["spiece_model"]}
    target = ClipTarget(HyditTokenizer, HyditModel)
    if "state_dict" in inspect.signature(comfy.sd.CLIP).parameters:
        return comfy.sd.CLIP(target, embeddings, tokenizer_data=tokenizer_data, state_dict=state_dicts, **options)
    clip = comfy.sd.CLIP(target, embeddings, tokenizer_data=tokenizer_data, **options)  # an older ComfyUI
    for state_dict in state_dicts:
        clip.load_sd(state_dict)
    return clip


def _read_encoder(path: Path) -> StateDict:
    """Read a file as ComfyUI's own loader does. Its tensors are mapped, so this is quick."""
    weights: StateDict
    weights, metadata = comfy.utils.load_torch_file(str(path), safe_load=True, return_metadata=True)
    if hasattr(comfy.utils, "convert_old_quants"):  # older versions read scaled fp8 as it is stored
        weights, _ = comfy.utils.convert_old_quants(weights, model_prefix="", metadata=metadata)
    return weights
