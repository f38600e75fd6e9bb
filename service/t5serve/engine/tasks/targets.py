"""Read what a request to /decode gives in the decoder's vocabulary: its targets, and its candidates."""

import numpy as np

from t5serve.engine.limits import Limits
from t5serve.engine.requests import DecodeRequest, as_id_lists, as_list
from t5serve.engine.text.ids import within_table
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Integers
from t5serve_client.errors import Remedy, brief


def read_targets(
    request: DecodeRequest, tokenizer: Tokenizer, limits: Limits, max_length: int, longer_limit: list[Remedy]
) -> list[Integers]:
    if request.target is not None and request.target_ids is not None:
        raise RequestError("invalid_value", "Give target or target_ids, not both.", param="target_ids")
    if request.max_new_tokens is not None:
        cause = "A target is scored whole, so max_new_tokens does not apply."
        raise RequestError("invalid_value", cause, "leave out one of them", param="max_new_tokens")
    param = "target" if request.target_ids is None else "target_ids"
    if request.target_ids is None:
        texts = as_list(request.target or "")
        limits.check_texts(texts, param)
        unchecked = (tokenizer.ids_of(encoding) for encoding in tokenizer.split(texts))
    else:
        id_lists = as_id_lists(request.target_ids)
        limits.check_count(len(id_lists), param)
        unchecked = (within_table(ids, tokenizer.vocab_size, param, index) for index, ids in enumerate(id_lists))

    targets = []
    for index, ids in enumerate(unchecked):
        if not 0 < len(ids) <= max_length:
            cause = f"has a target of {len(ids)} tokens, and may have 1 to {max_length}."
            raise RequestError("input_too_long", cause, "shorten it", *longer_limit, param=param, index=index)
        targets.append(ids)
    return targets


def read_candidates(candidates: list[int | str], tokenizer: Tokenizer) -> Integers:
    ids = []
    for index, candidate in enumerate(candidates):
        subject = f"candidates[{index}] is {brief(candidate)}"
        id_ = candidate if isinstance(candidate, int) else tokenizer.single_token(candidate)
        if id_ is None:
            pieces = tokenizer.list_pieces(str(candidate))
            cause = f"{subject}, which is not one token of this model: it is written as {pieces}."
            remedies = ("give the id of the piece that you mean", "score it as a target")
            raise RequestError("invalid_value", cause, *remedies, param="candidates")
        if not 0 <= id_ < tokenizer.vocab_size:
            cause = f"{subject}, outside this model's 0 to {tokenizer.vocab_size - 1}."
            raise RequestError("invalid_value", cause, param="candidates")
        ids.append(id_)
    return np.array(ids, np.int64)
