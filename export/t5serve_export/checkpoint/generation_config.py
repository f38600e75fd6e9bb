"""Read the settings that a checkpoint gives for predicting tokens."""

from typing import Any

from pydantic import BaseModel

from t5serve.bundle.manifest import Decoding, Precision
from t5serve.errors import SetupError
from t5serve_export import progress
from t5serve_export.checkpoint.families.family import Family

# These change what transformers' `generate` predicts, unless they have the value given here.
NOT_APPLIED = {
    "num_beams": 1,
    "length_penalty": 1,
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "penalty_alpha": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "max_length": None,
    "max_new_tokens": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "task_specific_params": None,  # transformers' pipelines take a prefix and such settings from these
}


class _Generation(BaseModel):
    pad_token_id: int = 0
    eos_token_id: int | list[int] = 1
    decoder_start_token_id: int | None = None
    bad_words_ids: list[list[int]] | None = None
    suppress_tokens: list[int] | None = None


def read_decoding(
    family: Family, config: dict[str, Any], generation_config: dict[str, Any], precision: Precision
) -> Decoding:
    if family.decoder is None:
        raise SetupError(f"A {config['model_type']} model has no decoder. Leave out --decoder.")
    entries = config | generation_config
    generation = _Generation.model_validate(entries)

    not_applied = {}
    for name, neutral in NOT_APPLIED.items():
        if entries.get(name) not in (None, neutral):
            not_applied[name] = entries[name]
    banned_ids = list(generation.suppress_tokens or [])
    for word in generation.bad_words_ids or []:
        if len(word) == 1:
            banned_ids.append(word[0])
        else:
            not_applied.setdefault("bad_words_ids", []).append(word)
    if not_applied:
        progress.note(f"Prediction is greedy, and does not apply the checkpoint's {', '.join(sorted(not_applied))}.")

    start_id = generation.decoder_start_token_id
    if start_id is None:
        start_id = generation.pad_token_id
    end_ids = generation.eos_token_id
    if isinstance(end_ids, int):
        end_ids = [end_ids]
    return Decoding(
        architecture=family.decoder.read(config),
        precision=precision,
        start_id=start_id,
        end_ids=end_ids,
        banned_ids=banned_ids,
        not_applied=not_applied,
    )
