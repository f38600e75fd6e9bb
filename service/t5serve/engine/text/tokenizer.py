"""Turn a request's texts or ids into checked token sequences."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tokenizers

from t5serve.bundle.folder import TARGET_TOKENIZER, TOKENIZER, Bundle
from t5serve.errors import RequestError
from t5serve.runtime.graph import Integers

# Texts are tokenized in groups of about this many characters, so that one that is too long is refused before
# all the others have been read.
GROUP_CHARACTERS = 65536


@dataclass(frozen=True)
class Tokens:
    ids: Integers  # [n]
    offsets: Integers | None = None  # [n, 2], in code points; None if the caller sent ids
    cut_off: tuple[int, int] | None = None  # the characters of the tokens that truncation dropped
    num_pads: int | None = None  # at the end; None if the request did not ask for padding

    @property
    def num_real(self) -> int:
        return len(self.ids) - (self.num_pads or 0)


class TooLong(Exception):
    def __init__(self, index: int, length: int) -> None:
        self.index, self.length = index, length


class Tokenizer:
    """Safe to share between threads: cutting is done here, never by changing the library's settings."""

    def __init__(self, bundle: Bundle, *, target: bool = False) -> None:
        """`target` asks for the decoder's."""
        self._backend = tokenizers.Tokenizer.from_file(str(bundle.folder / (TARGET_TOKENIZER if target else TOKENIZER)))
        self._settings, decoding = bundle.manifest.tokenization, bundle.manifest.decoding
        self._vocab_size = (decoding.architecture if target and decoding else bundle.manifest.architecture).vocab_size
        # An embedding table is often a little longer than the vocabulary.
        names = [self._backend.id_to_token(id_) or f"<unused_{id_}>" for id_ in range(self._vocab_size)]
        self._names = np.array(names, object)

    def from_texts(
        self, texts: list[str], max_length: int | None = None, truncate: bool = False, prompt: str = ""
    ) -> Iterator[Tokens]:
        """The prompt and a text are tokenized as one string. Offsets count from the start of the text."""
        for index, encoding in enumerate(self._encode(prompt, texts)):
            ids = np.array(encoding.ids, np.int64)
            if not len(ids):
                raise RequestError("invalid_value", f"Input {index} has no tokens. Send some text.", "text")
            if ids.max() >= self._vocab_size:  # a piece that Marian's vocabulary lacks
                ids[ids >= self._vocab_size] = self._settings.unknown_id or 0
            if self._settings.single_end and len(ids) > 1 and ids[-2] == ids[-1]:
                ids = ids[:-1]
            if max_length is None or len(ids) <= max_length:
                yield Tokens(ids, _within_text(encoding.offsets[: len(ids)], prompt))
                continue
            dropped = self._excess(encoding, len(ids), max_length)
            if not truncate or len(ids) - len(dropped) > max_length:
                raise TooLong(index, len(ids))
            # Token by token: all offsets of a huge text would hold the GIL for a second.
            kept = np.delete(np.arange(len(ids)), dropped)
            places = [*kept.tolist(), int(dropped[0]), int(dropped[-1])]
            offsets = _within_text([encoding.token_to_chars(place) or (0, 0) for place in places], prompt)
            yield Tokens(ids[kept], offsets[:-2], cut_off=(int(offsets[-2, 0]), int(offsets[-1, 1])))

    def from_ids(self, lists: list[list[int]], max_length: int) -> list[Tokens]:
        for index, ids in enumerate(lists):
            if len(ids) > max_length:
                raise TooLong(index, len(ids))
            for extreme in (min(ids), max(ids)):
                if not 0 <= extreme < self._vocab_size:
                    raise RequestError(
                        "invalid_value",
                        f"Input {index} has the id {extreme}, outside this model's 0 to {self._vocab_size - 1}. "
                        "POST /tokenize gives its ids for a text.",
                        "input_ids",
                    )
        return [Tokens(np.array(ids, np.int64)) for ids in lists]

    def pad(self, tokens: Tokens, length: int) -> Tokens:
        num_pads = length - len(tokens.ids)
        return replace(
            tokens,
            ids=np.pad(tokens.ids, (0, num_pads), constant_values=self._settings.pad_id),
            offsets=None if tokens.offsets is None else np.pad(tokens.offsets, ((0, num_pads), (0, 0))),
            num_pads=num_pads,
        )

    def prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts it: the prompt tokenized alone, less the end token."""
        [encoding] = self._encode("", [prompt])
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    def names(self, ids: Integers) -> list[str]:
        return list(self._names[ids].tolist())

    def to_text(self, ids: Integers) -> str:
        return str(self._backend.decode(ids.tolist(), skip_special_tokens=True))

    def describe(self, tokens: Tokens) -> dict[str, Any]:
        """The fields of a result that say how its input was read."""
        fields: dict[str, Any] = {"tokens": self.names(tokens.ids), "input_ids": tokens.ids}
        if tokens.offsets is not None:
            fields["offsets"] = tokens.offsets
        if tokens.num_pads is not None:
            fields["attention_mask"] = (np.arange(len(tokens.ids)) < tokens.num_real).astype(np.int8)
        return fields | {"unknown_tokens": int(np.count_nonzero(tokens.ids == self._settings.unknown_id))}

    def _encode(self, prompt: str, texts: list[str]) -> Iterator[tokenizers.Encoding]:
        start = size = 0
        for end, text in enumerate(texts, start=1):
            size += len(prompt) + len(text)
            if size >= GROUP_CHARACTERS or end == len(texts):
                # Unlike encode, encode_batch releases the GIL.
                yield from self._backend.encode_batch([prompt + text for text in texts[start:end]])
                start, size = end, 0

    def _excess(self, encoding: tokenizers.Encoding, length: int, max_length: int) -> Integers:
        """The positions to drop: from the text, and never the tokens that the tokenizer added around it."""
        text = np.flatnonzero(np.array(encoding.special_tokens_mask[:length]) == 0)  # a text can spell `</s>` itself
        if self._settings.single_end:
            text = text[text < length - 1]
        excess = length - max_length
        return text[:excess] if self._settings.truncation_side == "left" else text[-excess:]


def _within_text(offsets: list[tuple[int, int]], prompt: str) -> Integers:
    return np.maximum(np.array(offsets, np.int64) - len(prompt), 0)
