"""Read a query with each of its documents, and make each pair fit the model."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tokenizers

from t5serve.engine.loaded import LoadedBundle
from t5serve.engine.requests import RerankRequest
from t5serve.engine.text.reader import ADD_TRUNCATE
from t5serve.engine.text.tokenizer import as_slice
from t5serve.engine.text.windows import ADD_WINDOW, WindowSplitter, refuse_lone_overlap
from t5serve.errors import RequestError
from t5serve.runtime.arrays import Integers
from t5serve_client.errors import Remedy


@dataclass(frozen=True)
class Pair:
    """A query and a whole document, tokenized as one text."""

    ids: Integers
    document: slice  # its positions
    type_ids: Integers | None = None

    def ids_read(self, parts: list[Integers], *, with_query: bool) -> Integers:
        """The ids that the parts read, with each token counted once."""
        is_read = np.zeros(len(self.ids), bool)
        is_read[np.concatenate(parts)] = True
        if with_query:
            return self.ids[is_read]
        return self.ids[self.document][is_read[self.document]]


def as_pairs(model: LoadedBundle, request: RerankRequest) -> Iterator[Pair]:
    for encoding in model.tokenizer.split_pairs(request.query, request.texts):
        document = np.flatnonzero(np.array(encoding.sequence_ids, object) == 1)
        yield Pair(model.tokenizer.ids_of(encoding), as_slice(document), np.array(encoding.type_ids, np.int64))


def in_template(model: LoadedBundle, request: RerankRequest) -> Iterator[Pair]:
    before, after = model.mono_t5.around_document(request.query)
    for text, encoding in zip(request.texts, model.tokenizer.split(request.texts, before, after), strict=True):
        document = _tokens_ending_in(encoding, len(before), len(before) + len(text))
        yield Pair(model.tokenizer.ids_of(encoding), as_slice(document))


def _tokens_ending_in(encoding: tokenizers.Encoding, start: int, end: int) -> Integers:
    """The tokens that end in a range of characters. It bisects, since all offsets of a huge text take a second."""

    def end_of(position: int) -> int:
        offsets = encoding.token_to_chars(position)
        assert offsets is not None
        return offsets[1]

    positions = np.flatnonzero(np.array(encoding.special_tokens_mask) == 0)
    return positions[bisect_right(positions, start, key=end_of) : bisect_right(positions, end, key=end_of)]


class DocumentSplitter:
    """Truncates a document or splits it into windows. The query and the template are always kept whole."""

    def __init__(self, model: LoadedBundle, request: RerankRequest) -> None:
        if request.overlap is not None and request.window is None:
            refuse_lone_overlap()
        self._request = request
        self._truncate = model.limits.truncate if request.truncate is None else request.truncate
        self._windows = WindowSplitter(request.overlap or 0, model.limits, "texts")
        self._max_length = model.reader.max_pair_length
        is_servers_limit = model.manifest.classifier is None or self._max_length != model.manifest.classifier.max_length
        self._longer_limit = model.reader.longer_limit(self._max_length) if is_servers_limit else []

    def parts(self, index: int, pair: Pair) -> list[Integers]:
        """The positions to read: one list, or with `window` a list for each window."""
        request = self._request
        start, stop = pair.document.start, pair.document.stop
        num_others = len(pair.ids) - (stop - start)
        room = self._max_length - num_others
        if room < 1:
            cause = f"The query leaves no room for a document: it takes {num_others} of {self._max_length} tokens."
            raise RequestError("input_too_long", cause, "shorten it", *self._longer_limit, param="query")
        num_wanted = min(stop - start, request.max_document_tokens or stop)
        num_at_once = min(num_wanted, request.window or num_wanted)
        if num_at_once > room and not self._truncate:
            raise self._too_long(index, num_at_once, room)

        num_kept = num_wanted if request.window else min(num_wanted, room)
        kept = np.delete(np.arange(len(pair.ids)), slice(start + num_kept, stop))
        if request.window is None:
            return [kept]
        windows = self._windows.split(index, len(kept), slice(start, start + num_kept), min(request.window, room))
        return [kept[window.positions] for window in windows]

    def _too_long(self, index: int, num_tokens: int, room: int) -> RequestError:
        request = self._request
        size = f"a window of {num_tokens}" if request.window else num_tokens
        cause = f"has {size} tokens, and the query leaves room for {room} within the limit of {self._max_length}."
        if request.window:
            remedies = [Remedy(f"lower {{}} to {room}", option="window"), ADD_TRUNCATE]
        else:
            remedies = [ADD_TRUNCATE, ADD_WINDOW, Remedy("split the document")]
        if request.max_document_tokens is not None:
            remedies.append(Remedy(f"lower {{}} to {room}", option="max_tokens_per_doc"))
        if request.truncate is None:  # some clients cannot send it
            remedies.append(Remedy("turn on {}", setting="truncate"))
        return RequestError("input_too_long", cause, *remedies, *self._longer_limit, param="texts", index=index)
