"""Read the token ids that a caller has made itself, with their segments and their attention mask."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from t5serve.bundle.manifest import Architecture
from t5serve.engine.limits import Limits
from t5serve.engine.requests import EncodeRequest, as_id_lists
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Integers, Mask
from t5serve_client.errors import Remedy, brief


def read_ids(request: EncodeRequest, arch: Architecture, pad_id: int, limits: Limits) -> Iterator[Tokens]:
    assert request.input_ids is not None
    id_lists = as_id_lists(request.input_ids)
    limits.check_count(len(id_lists), "input_ids")
    if request.token_type_ids is not None and not arch.num_segments:
        cause = "This bundle has no table of segments."
        again = "for a BERT that was first exported in bundle format 1, export it again"
        raise RequestError("unsupported_output", cause, "leave token_type_ids out", again, param="token_type_ids")
    if request.attention_mask is not None and request.padding == "attended":
        cause = "attention_mask hides the pads, and this padding attends to them."
        raise RequestError("invalid_value", cause, "leave out one of them", param="attention_mask")
    segment_lists = _shaped_like_ids(id_lists, request.token_type_ids, "token_type_ids")
    masks = _shaped_like_ids(id_lists, request.attention_mask, "attention_mask")

    for index, (ids, segments, mask) in enumerate(zip(id_lists, segment_lists, masks, strict=True)):
        if mask is None and request.padding in ("masked", "zeroed"):
            refuse_unmasked_pad(ids[-1], pad_id, index)
        yield Tokens(
            ids=within_table(ids, arch.vocab_size, "input_ids", index),
            type_ids=None if segments is None else within_table(segments, arch.num_segments, "token_type_ids", index),
            mask=None if mask is None else _read_mask(mask, index),
        )


def _shaped_like_ids(id_lists: list[list[int]], values: list[Any] | None, param: str) -> Sequence[list[int] | None]:
    """For each input, a value for each of its ids."""
    if values is None:
        return [None] * len(id_lists)
    lists = as_id_lists(values)
    if len(lists) != len(id_lists):
        raise RequestError("invalid_value", f"{param} must be shaped like input_ids.", param=param)
    for index, (ids, own) in enumerate(zip(id_lists, lists, strict=True)):
        if len(own) != len(ids):
            cause = f"has {len(ids)} ids and {len(own)} of {param}, which must be shaped like input_ids."
            raise RequestError("invalid_value", cause, param=param, index=index)
    return lists


def refuse_unmasked_pad(last_id: int, pad_id: int, index: int) -> None:
    if last_id == pad_id:
        cause = f"ends in the pad id {pad_id}. Ids are used as given, so its pads would be attended to."
        remedies = (Remedy("add the tokenizer's {}", "attention_mask"), "send the ids without pads")
        raise RequestError("invalid_value", cause, *remedies, param="attention_mask", index=index)


def _read_mask(values: list[int], index: int) -> Mask:
    if not {0, 1}.issuperset(values):
        cause = f"has the attention_mask {brief(values)}, which may hold only ones and zeros."
        raise RequestError("invalid_value", cause, param="attention_mask", index=index)
    return np.array(values, bool)


def within_table(ids: list[int], table_size: int, param: str, index: int) -> Integers:
    for extreme in (min(ids), max(ids)):
        if not 0 <= extreme < table_size:
            cause = f"has the id {brief(extreme)}, outside this model's 0 to {table_size - 1}."
            raise RequestError("invalid_value", cause, param=param, index=index)
    return np.array(ids, np.int64)
