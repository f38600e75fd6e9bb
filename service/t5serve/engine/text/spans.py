"""Find the tokens that overlap each of a request's character ranges."""

from typing import cast

import numpy as np

from t5serve.engine.requests import EncodeRequest, as_list
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError, brief

Spans = list[list[int]]

MAX_SPANS = 4096  # in one text: they are pooled on the inference thread


def spans_by_text(request: EncodeRequest) -> list[Spans] | None:
    if request.spans is None:
        return None
    if request.text is None:
        raise _refuse("spans are ranges of characters, so they need text, not input_ids.")
    lists = [request.spans] if isinstance(request.text, str) else request.spans
    pairs = all(isinstance(span, list) and isinstance(span[0], int) for spans in lists for span in spans)
    if not pairs or len(lists) != len(as_list(request.text)):
        raise _refuse(
            "spans must be shaped like text: [[start, end], ...] for a single string, "
            "and a list of such lists, one for each text, for a list of texts."
        )
    if (most := max(map(len, lists))) > MAX_SPANS:
        raise _refuse(f"A text has {most} spans, and the limit is {MAX_SPANS}. Send them in several requests.")
    return cast(list[Spans], lists)


def span_rows(index: int, text: str, tokens: Tokens, spans: Spans) -> list[slice]:
    """The rows of the encoding for each span of the text with this index."""
    assert tokens.offsets is not None
    own = np.flatnonzero(tokens.offsets[:, 1] > 0)  # the tokens that the server added lie in no span
    starts, ends = tokens.offsets[own].T
    rows = []
    for start, end in spans:
        name = f"The span {brief([start, end])} of input {index}"
        if not 0 <= start < end <= len(text):
            raise _refuse(f"{name} must have 0 <= start < end <= {len(text)}, the text's length in code points.")
        if tokens.cut_off and start < tokens.cut_off[1] and end > tokens.cut_off[0]:
            raise _refuse(f"{name} reaches into {list(tokens.cut_off)}, which was cut off. Raise max_length.")
        first, last = ends.searchsorted(start, "right"), starts.searchsorted(end) - 1
        if first > last:
            raise _refuse(f"{name} holds no token. POST /tokenize gives the tokens' offsets.")
        rows.append(slice(own[first], own[last] + 1))
    return rows


def _refuse(message: str) -> RequestError:
    return RequestError("invalid_value", message, "spans")
