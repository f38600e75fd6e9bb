"""What transformers gives for the texts with which an export is checked."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from t5serve.runtime.graph import Floats
from t5serve_export.checkpoint.families.family import StackFormat
from t5serve_export.checkpoint.finding import Checkpoint
from t5serve_export.checkpoint.weights import read_tensors
from t5serve_export.verify.samples import CHECK

SOURCE, TARGET = CHECK[2], CHECK[3]


@dataclass(frozen=True)
class Expected:
    input_ids: list[int]
    encoding: Floats
    attentions: Floats  # of the first and the last layer


@dataclass(frozen=True)
class Scored:
    encoding: Floats  # of a source
    target_ids: list[int]
    logprobs: Floats  # of each target token


def token_ids(checkpoint: Checkpoint, tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Cut to the model's table of positions, and to a length that keeps the check quick."""
    return list(
        tokenizer(texts, truncation=True, max_length=check_length(checkpoint.architecture.max_length)).input_ids
    )


def check_length(max_length: int | None) -> int:
    return min(max_length or 800, 800)


def run_reference(checkpoint: Checkpoint, tokenizer: Any) -> list[Expected]:
    model = _load(checkpoint, checkpoint.family.encoder)
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    expected = []
    for input_ids in token_ids(checkpoint, tokenizer, CHECK):
        output = encoder(torch.tensor([input_ids]), output_attentions=True)
        attentions = torch.cat([output.attentions[0], output.attentions[-1]])
        expected.append(Expected(input_ids, output.last_hidden_state[0].numpy(), attentions.numpy()))
    return expected


def run_decoder_reference(checkpoint: Checkpoint, tokenizer: Any) -> Scored:
    assert checkpoint.decoding and checkpoint.family.decoder
    [source] = token_ids(checkpoint, tokenizer, [SOURCE])
    target = tokenizer(text_target=TARGET, truncation=True, max_length=min(len(source), 40)).input_ids
    shifted = torch.tensor([[checkpoint.decoding.start_id, *target[:-1]]])
    output = _load(checkpoint, checkpoint.family.decoder)(torch.tensor([source]), decoder_input_ids=shifted)
    logprobs = output.logits[0].log_softmax(dim=-1)[range(len(target)), target]
    return Scored(output.encoder_last_hidden_state[0].numpy(), target, logprobs.numpy())


def _load(checkpoint: Checkpoint, stack_format: StackFormat) -> Any:
    """From tensors that are read already: given the folder, transformers would want every shard."""
    kind = getattr(transformers, stack_format.reference)
    model = kind.from_pretrained(
        None,
        config=kind.config_class.from_pretrained(checkpoint.folder),
        state_dict=read_tensors(checkpoint.weight_files),
        attn_implementation="eager",
        dtype=torch.float32,
    )
    return model.requires_grad_(False)
