"""Find the tokens that overlap each of a request's character ranges."""

from typing import Any

import numpy as np

from t5serve.engine.requests import EncodeRequest, as_list
from t5serve.engine.text.tokenizer import Tokens
from t5serve.errors import RequestError
from t5serve_client.errors import Remedy, brief

Span = list[int]  # [start, end), in code points

MAX_SPANS = 4096  # in one text: they are pooled on an inference thread


def spans_by_text(request: EncodeRequest) -> list[list[Span]]:
    assert request.spans is not None
    if request.text is None:
        raise _spans_error("spans are ranges of characters, so they need text, not input_ids.")
    by_text: list[Any] = [request.spans] if isinstance(request.text, str) else request.spans
    if len(by_text) != len(as_list(request.text)) or not all(map(_is_list_of_spans, by_text)):
        raise _spans_error(
            "spans must be shaped like text: [[start, end], ...] for a single string, "
            "and a list of such lists, one for each text, for a list of texts."
        )
    for index, spans in enumerate(by_text):
        if len(spans) > MAX_SPANS:
            cause = f"has {len(spans)} spans, and the limit is {MAX_SPANS}."
            raise _spans_error(cause, "send them in several requests", index=index)
    return by_text


def _is_list_of_spans(items: list[Any]) -> bool:
    return all(isinstance(item, list) and len(item) == 2 and isinstance(item[0], int) for item in items)


def span_rows(index: int, text: str, tokens: Tokens, spans: list[Span], longer_limit: list[Remedy]) -> list[slice]:
    """The rows of the encoding for each span of the text with this index."""
    assert tokens.offsets is not None
    own = np.flatnonzero(tokens.offsets[:, 1] > 0)  # the tokens that were added to the text lie in no span
    starts, ends = tokens.offsets[own].T
    dropped = tokens.truncated_range

    def span_error(span: Span, fault: str, *remedies: str | Remedy) -> RequestError:
        return _spans_error(f"has the span {brief(span)}, which {fault}.", *remedies, index=index)

    rows = []
    for span in spans:
        start, end = span
        if not 0 <= start < end <= len(text):
            raise span_error(span, f"must have 0 <= start < end <= {len(text)}, the text's length in code points")
        if dropped and start < dropped[1] and end > dropped[0]:
            raise span_error(span, f"reaches what was truncated, {list(dropped)}", "split the text", *longer_limit)
        first = ends.searchsorted(start, "right")
        last = starts.searchsorted(end) - 1
        if first > last:
            raise span_error(span, "holds no token", "compare it with the tokens' offsets")
        rows.append(slice(own[first], own[last] + 1))
    return rows


def _spans_error(cause: str, *remedies: str | Remedy, index: int | None = None) -> RequestError:
    return RequestError("invalid_value", cause, *remedies, param="spans", index=index)
