"""What is run on both devices. Each case gives tensors with a row for each token, or for each text."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from t5serve.bundle.folder import Bundle
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.decoder import DecoderInput
from t5serve.runtime.edits import SiteEdit
from t5serve.runtime.encoder import ENCODER_TAPS, EncoderInput
from t5serve.runtime.packing import tap_width
from t5serve.runtime.session import Session

TEXT = (
    "The lighthouse was built in 1874, after three ships had run aground on the reef in a single winter. Its keeper "
    "rowed to the village once a week for bread, lamp oil and letters. Today the lamp is electric."
)
# On both sides of the multiples that kernels align to. The last is long enough to be split into tiles.
LENGTHS = (2, 7, 8, 9, 31, 33, 130, 1030)
DOCUMENT_LENGTHS = (12, 50, 23)
QUERY_LENGTH = 5

Case = Callable[[Session], list[Floats]]


class Cases:
    def __init__(self, bundle: Bundle) -> None:
        self._manifest = bundle.manifest
        self._arch = bundle.manifest.architecture
        self._ids = _token_ids(Tokenizer(bundle))
        self.by_name: dict[str, Case] = {
            "lengths": self._lengths,
            "batches": self._batches,
            "padding": self._padding,
            "internals": self._internals,
            "edits": self._edits,
        }
        if bundle.manifest.decoding:
            self._target_ids = _token_ids(Tokenizer(bundle, target=True))
            self.by_name["decoder"] = self._decoder
        if bundle.manifest.reranker == "monoT5":
            self.by_name["reranking"] = self._mono_t5
        if bundle.manifest.reranker == "cross-encoder":
            self.by_name["reranking"] = self._cross_encoder

    def text(self, length: int) -> EncoderInput:
        """The sample, repeated or truncated, with its own last token."""
        length = min(length, self._arch.max_length or length)
        ids = np.append(np.resize(self._ids[:-1], length - 1), self._ids[-1])
        return EncoderInput(ids, mean_rows=slice(0, length))

    def _lengths(self, session: Session) -> list[Floats]:
        tensors = []
        for length in LENGTHS:
            tensors += _encode(session, [self.text(length)])
        return tensors

    def _batches(self, session: Session) -> list[Floats]:
        return _encode(session, [self.text(length) for length in (40, 3, 64, 17, 17)])

    def _padding(self, session: Session) -> list[Floats]:
        """Two masked batches: one with pads on the right, and one that also hides tokens before and inside."""
        texts = []
        for length in (5, 16, 29):
            text = self.text(length)
            ids = np.pad(text.ids, (0, 37 - length), constant_values=self._manifest.tokenization.pad_id)
            texts.append(replace(text, ids=ids, key_positions=np.arange(length)))
        with_holes = [replace(text, key_positions=np.array([1, 2, 4 + index])) for index, text in enumerate(texts)]
        return _encode(session, texts) + _encode(session, with_holes)

    def _internals(self, session: Session) -> list[Floats]:
        """Every kind of tap. Attention weights are made from them on the host, so they need no case."""
        taps = ["encoding"]
        for layer in {0, self._arch.num_layers - 1}:
            taps += [f"{kind}.{layer}" for kind in ENCODER_TAPS]
        head_mask = np.ones((self._arch.num_layers, self._arch.num_heads), np.float32)
        head_mask[:, 0] = 0.5
        return _encode(session, [self.text(11), replace(self.text(26), taps=taps, head_mask=head_mask)])

    def _edits(self, session: Session) -> list[Floats]:
        """Each site of the last layer is set at one token, and added to at all, beside a text with no edits."""
        generator = np.random.default_rng(0)
        edits = []
        for kind in ("hidden_states", "head_outputs", "ffn_activations"):
            site = f"{kind}.{self._arch.num_layers - 1}"
            width = tap_width(site, self._arch)
            first, second = generator.standard_normal((2, 1, width), np.float32)
            edits.append(SiteEdit(site, width, slice(0, width), np.array([2]), first, adds=False))
            edits.append(SiteEdit(site, width, slice(0, width), None, second, adds=True))
        taps = {"encoding", *(edit.site for edit in edits)}
        return _encode(session, [self.text(11), replace(self.text(26), taps=taps, edits=edits)])

    def _decoder(self, session: Session) -> list[Floats]:
        """Two sequences at different positions: many tokens each, and then one at a time from the KV cache."""
        assert session.decoder is not None and self._manifest.decoding is not None
        ids = np.append(self._manifest.decoding.start_id, np.resize(self._target_ids, 20))
        encodings = [output["encoding"] for output in session.encoder.run([self.text(45), self.text(6)])]
        caches = [session.decoder.open_cache(len(encoding), len(ids)) for encoding in encodings]
        positions = [0, 0]
        tensors = []
        for counts in ([16, 3], [1, 1], [1, 1]):
            steps = []
            for index, count in enumerate(counts):
                start = positions[index]
                source = encodings[index] if start == 0 else None
                next_ids = ids[start + 1 : start + count + 1, None]
                steps.append(DecoderInput(caches[index], start, ids[start : start + count], source, next_ids, 5))
                positions[index] += count
            for output in session.decoder.run(steps):
                tensors.append(np.hstack([output.scores, output.best_scores]))
        for cache in caches:
            cache.release()
        return tensors

    def _mono_t5(self, session: Session) -> list[Floats]:
        """monoT5's reranking: each document takes one step of the decoder, which scores two labels."""
        assert self._manifest.decoding is not None
        documents = [self.text(length) for length in DOCUMENT_LENGTHS]
        return session.score_first_tokens(documents, self._manifest.decoding.start_id, self._target_ids[:2])

    def _cross_encoder(self, session: Session) -> list[Floats]:
        """A cross-encoder's pairs: a document follows its query, in the last segment."""
        last_segment = max(0, self._arch.num_segments - 1)
        pairs = []
        for length in DOCUMENT_LENGTHS:
            text = self.text(length)
            is_document = np.arange(len(text.ids)) >= QUERY_LENGTH
            pairs.append(replace(text, token_type_ids=is_document * last_segment))
        return _encode(session, pairs)


def _token_ids(tokenizer: Tokenizer) -> Integers:
    [encoding] = tokenizer.split([TEXT])
    return np.asarray(tokenizer.ids_of(encoding), np.int64)


def _encode(session: Session, texts: Sequence[EncoderInput]) -> list[Floats]:
    tensors = []
    for activations in session.encoder.run(texts):
        tensors += [np.atleast_2d(activations[name]) for name in sorted(activations)]
    return tensors
