"""The three paddings, against the diffusers pipelines' own prompt encoding."""

import warnings

import numpy as np
import pytest
import torch

from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import FLAN_SMALL, prose
from tests.support.reference import assert_close, model_of, tokenizer_of
from tests.support.serving import encode, error_of, in_process

with warnings.catch_warnings(action="ignore"):
    from diffusers import FluxPipeline, PixArtSigmaPipeline, WanPipeline

# Lower case and singly spaced: PixArt and Wan clean a prompt before they encode it, and the server never does.
PROMPTS = ["a lighthouse in fog, oil on canvas", "", PROSE.lower().strip()]
LENGTH = 77


def flux(**parts):
    absent = dict.fromkeys(["scheduler", "vae", "text_encoder", "tokenizer", "transformer"])
    pipeline = FluxPipeline(**absent, text_encoder_2=parts["text_encoder"], tokenizer_2=parts["tokenizer"])
    return pipeline._get_t5_prompt_embeds(PROMPTS, max_sequence_length=LENGTH, dtype=torch.float32)


def pixart(**parts):
    pipeline = PixArtSigmaPipeline(**parts, vae=None, transformer=None, scheduler=None)
    return pipeline.encode_prompt(PROMPTS, False, max_sequence_length=LENGTH)[0]


def wan(**parts):
    pipeline = WanPipeline(**parts, vae=None, scheduler=None)
    return pipeline.encode_prompt(PROMPTS, do_classifier_free_guidance=False, max_sequence_length=LENGTH)[0]


@pytest.mark.parametrize(("pipeline", "padding"), [(flux, "attended"), (pixart, "masked"), (wan, "zeroed")])
def test_prompt_embeds_match_the_pipelines(bundle_of, pipeline, padding):
    with torch.inference_mode():
        expected = pipeline(text_encoder=model_of(FLAN_SMALL), tokenizer=tokenizer_of(FLAN_SMALL))
    with in_process(bundle_of(FLAN_SMALL)) as client:
        results = encode(client, text=PROMPTS, pad_to=LENGTH, padding=padding, truncate=True)
    assert_close(np.stack([result["encoding"] for result in results]), expected)


@pytest.mark.parametrize("padding", ["attended", "masked", "zeroed"])
@pytest.mark.parametrize("length", [30, 700])
def test_every_field_is_padded(tiny, tiny_checkpoint, padding, length):
    fields = {"text": prose(6), "pad_to": length, "padding": padding}
    batch = tokenizer_of(tiny_checkpoint)(prose(6), padding="max_length", max_length=length, return_tensors="pt")
    mask, num_real = batch.attention_mask, int(batch.attention_mask.sum())
    with torch.inference_mode():
        output = model_of(tiny_checkpoint)(
            batch.input_ids, None if padding == "attended" else mask, output_attentions=True
        )
    encoding = output.last_hidden_state[0] * (mask.T if padding == "zeroed" else 1)

    [result] = encode(tiny, **fields, output_attentions=True, output_hidden_states=[-1])
    assert (result["input_ids"], result["attention_mask"]) == (batch.input_ids[0].tolist(), mask[0].tolist())
    assert (result["tokens"][-1], result["offsets"][-1], len(result["offsets"])) == ("<pad>", [0, 0], length)
    assert_close(result["encoding"], encoding)
    assert_close(result["hidden_states"][0], encoding)
    assert_close(result["attentions"], torch.cat(output.attentions))

    reply = tiny.post("/encode", json=fields | {"pooling": "mean"}).json()
    assert reply["usage"]["tokens"] == num_real
    assert_close(reply["results"][0]["embedding"], encoding[:num_real].mean(dim=0))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pad_to": 8}, "Give both"),
        ({"padding": "masked"}, "Give both"),
        ({"pad_to": 4096, "padding": "masked"}, "--max-length"),
        ({"pad_to": 8, "padding": "masked", "max_length": 9}, "above pad_to"),
        ({"pad_to": 2, "padding": "masked"}, "raise pad_to"),
    ],
)
def test_bad_padding_is_explained(tiny, fields, cause):
    assert cause in error_of(tiny.post("/encode", json={"text": "the cat sat", **fields}), 422)["message"]


@pytest.mark.parametrize("options", [{}, {"padding": "zeroed"}, {"padding": "masked", "pad_to": 30}])
def test_a_tokenizers_padded_ids_go_with_their_attention_mask(tiny, tiny_checkpoint, options):
    tokenizer = tokenizer_of(tiny_checkpoint)
    texts = [prose(4), "", prose(2, seed=1)]
    sent = tokenizer(texts, padding=True)
    batch = tokenizer(texts, padding="max_length", max_length=options.get("pad_to", len(sent.input_ids[0])))
    mask = torch.tensor(batch.attention_mask)[:, :, None]
    with torch.inference_mode():
        expected = model_of(tiny_checkpoint)(torch.tensor(batch.input_ids), mask[:, :, 0]).last_hidden_state

    results = encode(tiny, **sent, **options, pooling="mean", keep_encoding=True)
    assert [result["attention_mask"] for result in results] == batch.attention_mask
    is_zeroed = options.get("padding") == "zeroed"
    assert_close([result["encoding"] for result in results], expected * mask if is_zeroed else expected)
    assert_close([result["embedding"] for result in results], (expected * mask).sum(dim=1) / mask.sum(dim=1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pad_to": 3, "padding": "masked"}, "Input 1 ends in the pad id 0"),
        ({"pad_to": 9, "padding": "zeroed"}, "Add the tokenizer's attention_mask"),
        ({"padding": "masked"}, "Add the tokenizer's attention_mask, or pad them here with pad_to"),
        ({"attention_mask": [[1, 1, 1], [0, 0, 0]]}, "Input 1 has an attention_mask with no ones"),
        ({"attention_mask": [[1, 1, 1], [1, 1, 2]]}, "only ones and zeros"),
        ({"attention_mask": [[1, 1, 1], [1, 1]]}, "Input 1 has 3 ids and 2"),
        ({"attention_mask": [1, 1, 0]}, "shaped like input_ids"),
        ({"attention_mask": [[1, 1, 1], [1, 1, 0]], "padding": "attended"}, "attends to them"),
        ({"attention_mask": [1], "input_ids": None, "text": ""}, "goes with input_ids"),
    ],
)
def test_pads_that_would_be_misread_are_refused(tiny, fields, cause):
    error = error_of(tiny.post("/encode", json={"input_ids": [[5, 6, 1], [5, 1, 0]], **fields}), 422)
    assert error["param"] == "attention_mask"
    assert cause in error["message"]
