"""Whole diffusers pipelines, tiny and seeded. Each is saved as a published one is, and loaded by its own class."""

import string
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch
import transformers

from tests.support.checkpoints import GATED, SIZES, save_umt5, seeded, train_spiece

CLIP_WIDTH = 8
T5_WIDTH = SIZES["d_model"]


def save_flux(folder, t5_sizes=SIZES):
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,  # a patch of 2 by 2 in each of the 4 latent channels
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        axes_dims_rope=(4, 4, 8),
        joint_attention_dim=t5_sizes["d_model"],
        pooled_projection_dim=CLIP_WIDTH,
    )
    clip_tokenizer, clip = _make_clip(transformers.CLIPTextModel)
    t5_tokenizer, t5 = _make_t5(folder, t5_sizes)
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_make_vae(),
        text_encoder=clip,
        tokenizer=clip_tokenizer,
        text_encoder_2=t5,
        tokenizer_2=t5_tokenizer,
        transformer=_amplified(transformer),
    ).save_pretrained(folder)
    return folder


def save_sd3(folder):
    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        caption_projection_dim=16,
        joint_attention_dim=T5_WIDTH,
        pooled_projection_dim=2 * CLIP_WIDTH,
    )
    clip_tokenizer, clip = _make_clip(transformers.CLIPTextModelWithProjection)
    t5_tokenizer, t5 = _make_t5(folder)
    diffusers.StableDiffusion3Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_make_vae(),
        text_encoder=clip,
        tokenizer=clip_tokenizer,
        text_encoder_2=clip,
        tokenizer_2=clip_tokenizer,
        text_encoder_3=t5,
        tokenizer_3=t5_tokenizer,
        transformer=_amplified(transformer),
    ).save_pretrained(folder)
    return folder


def save_pixart(folder):
    torch.manual_seed(0)
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=8,
        num_layers=1,
        attention_head_dim=8,
        num_attention_heads=3,
        cross_attention_dim=24,
        caption_channels=T5_WIDTH,
    )
    tokenizer, t5 = _make_t5(folder)
    diffusers.PixArtSigmaPipeline(
        scheduler=diffusers.DDIMScheduler(),
        vae=_make_vae(),
        text_encoder=t5,
        tokenizer=tokenizer,
        transformer=_amplified(transformer),
    ).save_pretrained(folder)
    return folder


def save_wan(folder):
    umt5 = save_umt5(folder / "umt5")
    torch.manual_seed(0)
    transformer = diffusers.WanTransformer3DModel(
        num_layers=1, attention_head_dim=12, num_attention_heads=2, ffn_dim=32, text_dim=T5_WIDTH, rope_max_seq_len=32
    )
    diffusers.WanPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        text_encoder=seeded(transformers.UMT5EncoderModel, transformers.UMT5Config(**GATED)),
        tokenizer=transformers.AutoTokenizer.from_pretrained(umt5),
        transformer=_amplified(transformer),
    ).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class PipelineSpec:
    save: Callable
    t5_component: str
    options: dict  # of a call, beyond those that all share


PIPELINES = {
    "flux": PipelineSpec(save_flux, "text_encoder_2", {"true_cfg_scale": 2.0}),
    "sd3": PipelineSpec(save_sd3, "text_encoder_3", {}),
    "pixart": PipelineSpec(save_pixart, "text_encoder", {"use_resolution_binning": False, "clean_caption": False}),
    "wan": PipelineSpec(save_wan, "text_encoder", {"num_frames": 1}),
}


def _amplified(transformer):
    """Triple a denoiser's weights. At their initial size, the prompt hardly changes the image."""
    for weight in transformer.requires_grad_(False).parameters():
        weight *= 3
    return transformer


def _make_vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(4,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=1,
        shift_factor=0.0,
    )


def _make_t5(folder, sizes=SIZES):
    train_spiece(folder / "spiece")
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder / "spiece")
    return tokenizer, seeded(transformers.T5EncoderModel, transformers.T5Config(**sizes))


def _make_clip(model_class):
    letters = string.ascii_lowercase
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    config = transformers.CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=CLIP_WIDTH,
        projection_dim=CLIP_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return tokenizer, model_class(config)
