"""What transformers gives: the numbers that t5serve must match."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForTextEncoding, AutoTokenizer


@cache
def tokenizer_of(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@cache
def model_of(checkpoint):
    return AutoModelForTextEncoding.from_pretrained(checkpoint, attn_implementation="eager", dtype=torch.float32)


@cache
def seq2seq_of(checkpoint):
    model = AutoModelForSeq2SeqLM.from_pretrained(checkpoint, attn_implementation="eager", dtype=torch.float32)
    return model.requires_grad_(False)


def reference(checkpoint, input_ids, head_mask=None):
    """One text's tensors, named and shaped as in a result of /encode."""
    model, length = model_of(checkpoint), len(input_ids)
    attentions = [block.layer[0].SelfAttention for block in model.encoder.block]
    factors = torch.tensor(head_mask) if head_mask else torch.ones(len(attentions), model.config.num_heads)
    projected = {"queries": [], "keys": [], "values": []}

    def record(kind):
        return lambda _, __, output: projected[kind].append(output.view(length, -1, model.config.d_kv).transpose(0, 1))

    def mask(layer):  # transformers has no head_mask: scale each head's part of the output projection's input
        return lambda _, inputs: inputs[0] * factors[layer].repeat_interleave(model.config.d_kv)

    hooks = []
    for layer, attention in enumerate(attentions):
        hooks += [getattr(attention, kind[0]).register_forward_hook(record(kind)) for kind in projected]
        hooks.append(attention.o.register_forward_pre_hook(mask(layer)))
    with torch.inference_mode():
        output = model(torch.tensor([input_ids]), output_attentions=True, output_hidden_states=True)
        biases = [a.compute_bias(length, length) for a in attentions if a.has_relative_attention_bias]
    for hook in hooks:
        hook.remove()
    tensors = {
        "encoding": output.last_hidden_state[0],
        "attentions": torch.cat(output.attentions) * factors[:, :, None, None],
        "position_bias": torch.cat(biases),
        "hidden_states": torch.cat(output.hidden_states),
        **{kind: torch.stack(found) for kind, found in projected.items()},
    }
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def plain_reference(model, input_ids):
    """For any encoder that transformers has loaded with eager attention."""
    with torch.inference_mode():
        output = model(torch.tensor([input_ids]), output_attentions=True, output_hidden_states=True)
    return {
        "encoding": output.last_hidden_state[0].numpy(),
        "attentions": torch.cat(output.attentions).numpy(),
        "hidden_states": torch.cat(output.hidden_states).numpy(),
    }


def assert_close(ours, theirs, tolerance=1e-4):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape
    error = np.abs(ours - theirs).max()
    assert error <= tolerance, f"off by {error:.1e}"


def assert_close_by_row(ours, theirs, tolerance=1e-4):
    """For tensors that are not normalized: the tolerance is a share of each row's largest magnitude."""
    scale = np.abs(theirs).max(axis=-1, keepdims=True)
    assert np.shape(ours) == theirs.shape
    assert_close(ours / scale, theirs / scale, tolerance)


def decoder_reference(model, input_ids, target_ids):
    """One sequence's tensors, named as in a result of /decode, and `all_logprobs`: [m, vocabulary]."""
    with torch.inference_mode():
        labels = torch.tensor([target_ids])
        output = model(torch.tensor([input_ids]), labels=labels, output_attentions=True, use_cache=False)
    all_logprobs = output.logits[0].log_softmax(-1).numpy()
    return {
        "all_logprobs": all_logprobs,
        "logprobs": all_logprobs[range(len(target_ids)), target_ids],
        "attentions": torch.cat(output.decoder_attentions).numpy(),
        "cross_attentions": torch.cat(output.cross_attentions).numpy(),
    }


def greedy_ids(model, input_ids, max_new_tokens):
    """Without a KV cache: transformers' fails on a umT5 whose decoder is deeper than its encoder."""
    output = model.generate(torch.tensor([input_ids]), max_new_tokens=max_new_tokens, num_beams=1, use_cache=False)
    return output[0, 1:].tolist()
