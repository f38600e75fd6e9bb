"""A whole FLUX pipeline, tiny and seeded."""

import string

import diffusers
import numpy as np
import torch
import transformers

from tests.support.checkpoints import SIZES, seeded, train_spiece

CLIP_WIDTH = 16


def save_flux(folder):
    train_spiece(folder / "spiece")
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,  # a patch of 2 by 2 in each of the 4 latent channels
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        axes_dims_rope=(4, 4, 8),
        joint_attention_dim=SIZES["d_model"],
        pooled_projection_dim=CLIP_WIDTH,
    )
    for weight in transformer.requires_grad_(False).parameters():
        weight *= 3  # at their initial size, the prompt hardly changes the image
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=1,
        shift_factor=0.0,
    )
    clip_tokenizer, clip = _make_clip()
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=clip,
        tokenizer=clip_tokenizer,
        text_encoder_2=seeded(transformers.T5EncoderModel, transformers.T5Config(**SIZES)),
        tokenizer_2=transformers.T5Tokenizer.from_pretrained(folder / "spiece"),
        transformer=transformer,
    ).save_pretrained(folder)
    return folder


def draw(folder, prompt, **options):
    """The image that the pipeline makes with its own T5, as whole numbers."""
    pipeline = diffusers.FluxPipeline.from_pretrained(folder)
    output = pipeline(prompt, height=256, width=256, num_inference_steps=4, generator=torch.manual_seed(0), **options)
    return np.asarray(output.images[0], int)


def _make_clip():
    letters = string.ascii_lowercase
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    config = transformers.CLIPTextConfig(
        vocab_size=len(pieces),
        hidden_size=CLIP_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return tokenizer, transformers.CLIPTextModel(config)
