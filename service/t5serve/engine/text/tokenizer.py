"""Turn texts into token ids, and truncate those that are too long as transformers does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tokenizers
from numpy.typing import NDArray

from t5serve.bundle.folder import TARGET_TOKENIZER, TOKENIZER, Bundle
from t5serve.runtime.arrays import Integers, Mask
from t5serve_client.errors import brief
from t5serve_client.results import TokenizeResult

# Texts are tokenized in groups of up to this many characters, so that an error, or a caller that leaves, stops the
# work early. The library spreads a group over threads that all requests share. A longer text goes alone, and so runs
# on its caller's thread, where it holds up nobody else.
GROUP_CHARACTERS = 16384
# A lone text that is shorter is tokenized in less time than it takes to give up the GIL and get it back.
QUERY_CHARACTERS = 512


@dataclass(frozen=True)
class Tokens:
    ids: Integers  # [n]
    offsets: Integers | None = None  # [n, 2], in code points; None if the caller sent ids
    type_ids: Integers | None = None  # [n], each token's segment
    truncated_range: tuple[int, int] | None = None  # the characters of the tokens that truncation dropped
    mask: Mask | None = None  # [n], False on pads; None if the request has neither pad_to nor attention_mask

    @property
    def real_rows(self) -> Integers:
        """The positions that are not pads."""
        return np.arange(len(self.ids)) if self.mask is None else np.flatnonzero(self.mask)

    @property
    def num_real(self) -> int:
        return len(self.ids) if self.mask is None else int(np.count_nonzero(self.mask))

    @property
    def num_given(self) -> int:
        """The number of tokens that stand for the caller's own characters or ids."""
        return self.num_real if self.offsets is None else int(np.count_nonzero(self.offsets[:, 1]))


class Tokenizer:
    """Wraps the `tokenizers` library. It truncates and pads without changing any setting, so threads can share it."""

    def __init__(self, bundle: Bundle, *, target: bool = False) -> None:
        """Load the encoder's tokenizer, or with `target` the decoder's."""
        manifest = bundle.manifest
        self._settings = manifest.tokenization
        if target:
            assert manifest.decoding
            self._backend = tokenizers.Tokenizer.from_buffer(bundle.read(TARGET_TOKENIZER))
            self.vocab_size = manifest.decoding.architecture.vocab_size
        else:
            self._backend = tokenizers.Tokenizer.from_buffer(bundle.read(TOKENIZER))
            self.vocab_size = manifest.architecture.vocab_size
        # An embedding table is often a little longer than the vocabulary.
        names = [self._backend.id_to_token(id_) or f"<unused_{id_}>" for id_ in range(self.vocab_size)]
        self._names = np.array(names, object)

    def split(self, texts: Sequence[str], prefix: str = "", suffix: str = "") -> Iterator[tokenizers.Encoding]:
        """Tokenize each text as one string with the prefix and the suffix."""
        if len(texts) == 1 and len(only := prefix + texts[0] + suffix) < QUERY_CHARACTERS:
            yield self._backend.encode(only)
            return
        for group in _groups(texts, len(prefix) + len(suffix)):
            # Unlike encode, encode_batch releases the GIL.
            yield from self._backend.encode_batch([prefix + text + suffix for text in group])

    def split_pairs(self, first: str, seconds: Sequence[str]) -> Iterator[tokenizers.Encoding]:
        for group in _groups(seconds, len(first)):
            yield from self._backend.encode_batch([(first, second) for second in group])

    def ids_of(self, encoding: tokenizers.Encoding) -> Integers:
        ids = np.array(encoding.ids, np.int64)
        ids[ids >= self.vocab_size] = self._settings.unknown_id or 0  # a piece that Marian's vocabulary lacks
        if self._settings.single_end and len(ids) > 1 and ids[-2] == ids[-1]:
            return ids[:-1]
        return ids

    def whole(self, encoding: tokenizers.Encoding, ids: Integers, prompt: str = "") -> Tokens:
        return Tokens(ids, _within_text(encoding.offsets[: len(ids)], prompt))

    def truncate(
        self, encoding: tokenizers.Encoding, ids: Integers, max_length: int, prompt: str = ""
    ) -> Tokens | None:
        """Drop tokens of the text, never those that the tokenizer put around it. None if that is not enough."""
        droppable = np.flatnonzero(~self._is_added(encoding, len(ids)))
        excess = len(ids) - max_length
        if excess > len(droppable):
            return None
        dropped = droppable[:excess] if self._settings.truncation_side == "left" else droppable[-excess:]
        kept = np.delete(np.arange(len(ids)), dropped)

        def offsets(positions: Integers) -> Integers:
            """Fetch offsets one by one: all those of a huge text would hold the GIL for a second."""
            return _within_text(
                [encoding.token_to_chars(position) or (0, 0) for position in positions.tolist()], prompt
            )

        first_dropped, last_dropped = offsets(dropped[[0, -1]]).tolist()
        return Tokens(ids[kept], offsets(kept), truncated_range=(first_dropped[0], last_dropped[1]))

    def pad(self, tokens: Tokens, length: int) -> Tokens:
        num_pads = length - len(tokens.ids)
        ids = np.pad(tokens.ids, (0, num_pads), constant_values=self._settings.pad_id)
        mask = np.ones(len(tokens.ids), bool) if tokens.mask is None else tokens.mask
        padded = replace(tokens, ids=ids, mask=np.pad(mask, (0, num_pads)))
        if tokens.offsets is not None:
            padded = replace(padded, offsets=np.pad(tokens.offsets, ((0, num_pads), (0, 0))))
        if tokens.type_ids is not None:
            padded = replace(padded, type_ids=np.pad(tokens.type_ids, (0, num_pads)))
        return padded

    def single_token(self, name: str) -> int | None:
        """The id of a text that is one token, such as `true`, or of a piece that is no text, such as `▁`.

        T5 writes the text `0` as `▁` and `0`. The piece `0` starts no word, so it is not what that text means.
        """
        ids = self._backend.encode(name, add_special_tokens=False).ids
        if len(ids) == 1 and ids[0] != self._settings.unknown_id:
            id_: int | None = ids[0]
        else:
            id_ = self._backend.token_to_id(name)
            if id_ is not None and self._backend.decode([id_], skip_special_tokens=True) == name:
                return None
        return id_ if id_ is not None and id_ < self.vocab_size else None

    def list_pieces(self, text: str) -> str:
        """For an error: the first pieces of a text, with their ids."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        pieces = [f"{brief(piece)} (id {id_})" for piece, id_ in zip(encoding.tokens[:4], encoding.ids, strict=False)]
        return " + ".join(pieces) + (" + ..." if len(encoding) > len(pieces) else "") or "no token at all"

    def is_ordinary_id(self, id_: int) -> bool:
        return id_ < self.vocab_size and id_ not in self._backend.get_added_tokens_decoder()

    def own_positions(self, encoding: tokenizers.Encoding, tokens: Tokens) -> slice:
        """Where the text itself lies in all its tokens: after any start token and prompt, and before the end token."""
        assert tokens.offsets is not None
        is_own = ~self._is_added(encoding, len(tokens.ids)) & (tokens.offsets[:, 1] > 0)
        return as_slice(np.flatnonzero(is_own))

    def count_unknown(self, ids: Integers) -> int:
        return int(np.count_nonzero(ids == self._settings.unknown_id))

    def prompt_length(self, prompt: str) -> int:
        """A prompt's length as sentence-transformers counts it: tokenized alone, less the end token."""
        [encoding] = self.split([prompt])
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    def names(self, ids: Integers) -> list[str]:
        return list(self._names[ids].tolist())

    def to_text(self, ids: Integers) -> str:
        return str(self._backend.decode(ids.tolist(), skip_special_tokens=True))

    def describe(self, tokens: Tokens) -> TokenizeResult:
        return TokenizeResult(
            tokens=self._names[tokens.ids].tolist(),
            input_ids=tokens.ids.tolist(),
            offsets=None if tokens.offsets is None else tokens.offsets.tolist(),
            unknown_tokens=self.count_unknown(tokens.ids),
        )

    def _is_added(self, encoding: tokenizers.Encoding, length: int) -> NDArray[np.bool_]:
        """Which tokens the tokenizer put around the text. Their ids cannot tell: a text can spell `</s>` itself."""
        is_added = np.array(encoding.special_tokens_mask[:length], bool)
        if self._settings.single_end:
            is_added[-1] = True
        return is_added


def as_slice(positions: Integers) -> slice:
    """The slice from the first of the positions to the last."""
    if len(positions) == 0:
        return slice(0, 0)
    return slice(int(positions[0]), int(positions[-1]) + 1)


def _groups(texts: Sequence[str], added_to_each: int) -> Iterator[Sequence[str]]:
    group: list[str] = []
    group_size = 0
    for text in texts:
        size = added_to_each + len(text)
        if group and group_size + size > GROUP_CHARACTERS:
            yield group
            group = []
            group_size = 0
        group.append(text)
        group_size += size
    yield group


def _within_text(offsets: list[tuple[int, int]], prompt: str) -> Integers:
    with_prompt = np.array(offsets, np.int64)
    return np.maximum(with_prompt - len(prompt), 0) if prompt else with_prompt
