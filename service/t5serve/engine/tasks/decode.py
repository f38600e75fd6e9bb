"""One text's way through the decoder, in turns short enough for other requests to run between them."""

from dataclasses import dataclass

import numpy as np

from t5serve.bundle.manifest import Decoding
from t5serve.engine.inference import Fields, Rows
from t5serve.engine.outputs.attention import Internals
from t5serve.engine.outputs.dtypes import finish
from t5serve.engine.requests import DecodeRequest
from t5serve.engine.text.tokenizer import Tokenizer
from t5serve.runtime.graph import Floats, Integers
from t5serve.runtime.session import DecoderSession

STEPS_PER_TURN = 4
# A given target is scored in passes of this many tokens, each of which makes a row as long as the vocabulary.
SCORED_PER_TURN = 256


@dataclass(frozen=True)
class Decoder:
    session: DecoderSession
    tokenizer: Tokenizer
    settings: Decoding


class Generation:
    """Scores `target`, or without one predicts greedily. Row i of everything is the step that predicts token i."""

    def __init__(
        self, decoder: Decoder, request: DecodeRequest, internals: Internals, target: Integers | None, length: int
    ) -> None:
        """`length` is the target's, or the most tokens to predict."""
        self._decoder, self._request, self._internals = decoder, request, internals
        self._target, self._length = target, length
        self._ids = [decoder.settings.start_id]  # and then the target so far
        self._logprobs: list[float] = []
        self._state: dict[str, Floats] | None = None
        layers = internals.layers if request.output_attentions else ()
        self._queries: dict[str, list[Floats]] = {f"{kind}queries.{i}": [] for i in layers for kind in ("", "cross_")}
        self._result: Fields | None = None

    def advance(self, rows: Rows) -> Fields | None:
        for _ in range(STEPS_PER_TURN if self._target is None else 1):
            if not self._is_complete():
                self._step(rows["encoding"])
        if self._result is None and self._is_complete():
            self._result = self._conclude()
            self._state, self._queries = None, {}
        return self._result

    def _is_complete(self) -> bool:
        return len(self._logprobs) == self._length or (self._target is None and self._has_ended())

    def _has_ended(self) -> bool:
        return len(self._ids) > 1 and self._ids[-1] in self._decoder.settings.end_ids

    def _step(self, encoding: Floats) -> None:
        done = len(self._logprobs)
        given = [] if self._target is None else self._target[done : done + SCORED_PER_TURN].tolist()
        state = self._decoder.session.run(np.array([self._ids[-1], *given[:-1]]), encoding, self._state)
        logprobs = state.pop("logprobs")
        if not given:
            logprobs[0, self._decoder.settings.banned_ids] = -np.inf
        chosen = given or [int(logprobs[0].argmax())]
        self._state = state
        self._ids += chosen
        self._logprobs += logprobs[range(len(chosen)), chosen].tolist()
        for name, parts in self._queries.items():
            parts.append(state[name])

    def _conclude(self) -> Fields:
        assert self._state is not None
        request, internals, tokenizer = self._request, self._internals, self._decoder.tokenizer
        ids = np.array(self._ids[1:])
        tensors = {"logprobs": np.array(self._logprobs, np.float32)}
        if request.output_attentions:
            rows = self._state | {name: np.concatenate(parts) for name, parts in self._queries.items()}
            future = np.triu(np.full((len(ids), len(ids)), -np.inf, np.float32), 1)
            tensors["attentions"] = internals.attentions(rows, internals.position_bias(len(ids)), future)
            tensors["cross_attentions"] = internals.attentions(rows, None, None, "cross_")
        if request.output_position_bias:
            tensors["position_bias"] = internals.position_bias(len(ids))
        return {
            "target_tokens": tokenizer.names(ids),
            "target_ids": ids,
            "text": tokenizer.to_text(ids),
            "finish_reason": "stop" if self._has_ended() else "length",
            **finish(tensors, request.dtype),
        }
