"""transformers has no head masks and no scale on the bias, so its models are edited to have them."""

import copy
import re
from functools import partial

import numpy as np
import torch

# The output projections of each attention, in T5, umT5, Marian and MPNet.
OUTPUT_PROJECTIONS = {
    "head_mask": r"(model\.)?encoder\..*\.(o|out_proj)",
    "decoder_head_mask": r"(model\.)?decoder\..*\.(SelfAttention\.o|self_attn\.out_proj)",
    "cross_attn_head_mask": r"(model\.)?decoder\..*\.(EncDecAttention\.o|encoder_attn\.out_proj)",
}


def random_factors(num_layers, num_heads, seed):
    """[layers][heads], all different, with one head off."""
    generator = np.random.default_rng(seed)
    factors = generator.uniform(-0.5, 1.5, (num_layers, num_heads))
    factors[generator.integers(num_layers), generator.integers(num_heads)] = 0
    return factors.tolist()


def intervened(model, bias_scale=None, **masks):
    """A copy of the model, changed as the fields of a request say. Its attention weights come before the masks."""
    model = copy.deepcopy(model).requires_grad_(False)
    for name, mask in masks.items():
        _mask_heads(model, OUTPUT_PROJECTIONS[name], torch.tensor(mask))
    if bias_scale is not None:
        _scale_bias(model, torch.tensor(bias_scale))
    return model


def times_mask(attentions, mask):
    return attentions * np.array(mask)[:, :, None, None]


def _mask_heads(model, pattern, mask):
    projections = [module for name, module in model.named_modules() if re.fullmatch(pattern, name)]
    for projection, factors in zip(projections, mask, strict=True):
        projection.weight *= factors.repeat_interleave(projection.in_features // len(factors))


def _scale_bias(model, scale):
    config = model.config
    by_layer = scale.expand(config.num_hidden_layers, config.num_attention_heads)
    for layer, factors in enumerate(by_layer):
        if config.model_type == "umt5":
            model.encoder.block[layer].layer[0].SelfAttention.relative_attention_bias.weight *= factors
        elif config.model_type == "mpnet":
            hook = partial(_scale_mpnets_bias, factors[:, None, None])
            model.encoder.layer[layer].attention.attn.register_forward_pre_hook(hook)
        else:
            first = model.encoder.block[0].layer[0].SelfAttention
            hook = partial(_replace_t5s_bias, first, factors[:, None, None])
            model.encoder.block[layer].layer[0].SelfAttention.register_forward_pre_hook(hook, with_kwargs=True)


def _scale_mpnets_bias(factors, _, arguments):
    hidden_states, mask, bias = arguments
    return hidden_states, mask, bias * factors


def _replace_t5s_bias(first_attention, factors, _, arguments, keywords):
    """Each layer hands its bias on to the next, so the learned one is made anew."""
    length = arguments[0].shape[1]
    return arguments, keywords | {"position_bias": first_attention.compute_bias(length, length) * factors}
