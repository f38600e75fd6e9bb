"""Find the diffusers pipeline that is calling a `TextEncoder`, and check that the served model suits it."""

import inspect
from types import FrameType
from typing import Any

from t5serve_client.model_check import check_vocabulary, check_width
from t5serve_client.results import EncodeResult

# By a denoiser's class, the entry of its config that holds T5's width. With any other, torch reports the two shapes.
WIDTH_ENTRIES = {
    "FluxTransformer2DModel": "joint_attention_dim",
    "SD3Transformer2DModel": "joint_attention_dim",
    "PixArtTransformer2DModel": "caption_channels",
    "WanTransformer3DModel": "text_dim",
}
PIPELINE_PACKAGES = ("diffusers", "diffusers_modules", "compel")  # the second holds community pipelines
REMEDY = "Serve the pipeline's own text encoder."


def check_calling_pipeline(encoder: object, width: int, results: list[EncodeResult]) -> None:
    found = _find_calling_pipeline(encoder)
    if found is None:
        return
    pipeline, component_name = found
    denoiser: Any = getattr(pipeline, "transformer", None)
    if width_entry := WIDTH_ENTRIES.get(type(denoiser).__name__):
        check_width(width, denoiser.config[width_entry] or width, REMEDY)
    tokenizer = getattr(pipeline, component_name.replace("text_encoder", "tokenizer"), None)
    if tokenizer is not None:
        for result in results:
            check_vocabulary(result, tokenizer.convert_ids_to_tokens, REMEDY)


def _find_calling_pipeline(encoder: object) -> tuple[Any, str] | None:
    """The pipeline and its name for the encoder. A pipeline tells its components nothing, so the stack is searched."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if _may_be_pipeline_frame(frame) else None
        for name, component in getattr(caller, "__dict__", {}).items():
            # torch.compile wraps a module, and keeps it as _orig_mod.
            if name.startswith("text_encoder") and getattr(component, "_orig_mod", component) is encoder:
                return caller, name
        frame = frame.f_back
    return None


def _may_be_pipeline_frame(frame: FrameType) -> bool:
    """Whether to read a frame's locals. Before Python 3.13, that keeps them alive even after a `del`."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in PIPELINE_PACKAGES or frame.f_code.co_name == "encode_prompt"
