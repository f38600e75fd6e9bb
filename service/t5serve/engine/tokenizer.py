"""Turn a request's texts or ids into checked token sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from t5serve.errors import RequestError
from t5serve.runtime.bundle import TOKENIZER, Bundle
from t5serve.runtime.graph import Integers

# Texts are tokenized in groups of about this many characters, so that one that is too long is refused before
# all the others have been read.
GROUP_CHARACTERS = 65536


@dataclass(frozen=True)
class Tokens:
    ids: Integers  # [n]
    offsets: Integers | None = None  # [n, 2], in code points; None if the caller sent ids
    truncated: bool = False


class Tokenizer:
    """Safe to share between threads: cutting is done here, never by changing the library's settings."""

    def __init__(self, bundle: Bundle) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(bundle.folder / TOKENIZER))
        self._settings = bundle.manifest.tokenization
        self._vocab_size = bundle.manifest.architecture.vocab_size
        # An embedding table is often a little longer than the vocabulary.
        names = [self._backend.id_to_token(id_) or f"<unused_{id_}>" for id_ in range(self._vocab_size)]
        self._names = np.array(names, object)

    def from_texts(self, texts: list[str], max_length: int | None = None, truncate: bool = False) -> list[Tokens]:
        sequences = []
        for index, encoding in enumerate(self._encode(texts)):
            ids, offsets = np.array(encoding.ids, np.int64), np.array(encoding.offsets, np.int64)
            if not len(ids):
                raise RequestError("invalid_value", f"Input {index} has no tokens. Send some text.", "text")
            if max_length is None or len(ids) <= max_length:
                sequences.append(Tokens(ids, offsets))
            elif truncate:
                kept = self._cut(encoding, max_length)
                sequences.append(Tokens(ids[kept], offsets[kept], truncated=True))
            else:
                raise _too_long(index, len(ids), max_length, "text", 'Send "truncate": true, split the text')
        return sequences

    def from_ids(self, lists: list[list[int]], max_length: int) -> list[Tokens]:
        for index, ids in enumerate(lists):
            if len(ids) > max_length:
                raise _too_long(index, len(ids), max_length, "input_ids", "Ids are never cut: send fewer")
            for extreme in (min(ids), max(ids)):
                if not 0 <= extreme < self._vocab_size:
                    raise RequestError(
                        "invalid_value",
                        f"Input {index} has the id {extreme}, outside this model's 0 to {self._vocab_size - 1}. "
                        "POST /tokenize gives its ids for a text.",
                        "input_ids",
                    )
        return [Tokens(np.array(ids, np.int64)) for ids in lists]

    def describe(self, tokens: Tokens) -> dict[str, Any]:
        """The fields of a result that say how its input was read."""
        return {
            "tokens": self._names[tokens.ids].tolist(),
            "input_ids": tokens.ids,
            **({} if tokens.offsets is None else {"offsets": tokens.offsets}),
            "unknown_tokens": int(np.count_nonzero(tokens.ids == self._settings.unknown_id)),
        }

    def _encode(self, texts: list[str]) -> Iterator[tokenizers.Encoding]:
        start = size = 0
        for end, text in enumerate(texts, start=1):
            size += len(text)
            if size >= GROUP_CHARACTERS or end == len(texts):
                yield from self._backend.encode_batch(texts[start:end])  # unlike encode, it releases the GIL
                start, size = end, 0

    def _cut(self, encoding: tokenizers.Encoding, max_length: int) -> Integers:
        """The positions that stay: the tokens that the tokenizer added, and as much of the text as fits."""
        added = np.array(encoding.special_tokens_mask, bool)  # not the ids: a text can spell `</s>` itself
        text = np.flatnonzero(~added)
        excess = len(added) - max_length
        dropped = text[:excess] if self._settings.truncation_side == "left" else text[-excess:]
        return np.delete(np.arange(len(added)), dropped)


def _too_long(index: int, length: int, max_length: int, param: str, remedy: str) -> RequestError:
    return RequestError(
        "input_too_long",
        f"Input {index} has {length} tokens, and the limit is {max_length}. "
        f"{remedy}, or raise max_length (up to the server's --max-length).",
        param,
    )
