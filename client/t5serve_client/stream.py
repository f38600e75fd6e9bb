"""Cut any number of inputs into requests, keep two under way, and give back each input's outcome in order."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from t5serve_client.edits import Edits
from t5serve_client.errors import Error, ServerError, brief
from t5serve_client.inputs import BadValue, Entries, size_of, to_plain

if TYPE_CHECKING:
    from t5serve_client.methods import Methods

Route = Literal["encode", "decode", "rerank", "tokenize"]

# Requests of about this size keep the engine's batches full, and cost little to send again.
REQUEST_CHARACTERS = 65536
# While one request's results are read, the engine works on the next.
NUM_UNDER_WAY = 2
# Above this share of <unk> tokens, the model is unlikely to be reading the inputs at all.
SUSPICIOUS_UNKNOWN_SHARE = 0.1
# Fewer inputs may get past these. Only the engine can tell a reply's size, since only it has the tokenizer.
# And inference fails when one text is too long for the device's memory.
SIZE_CODES = ("body_too_large", "response_too_large", "too_many_inputs", "input_too_long", "inference_failed")


@dataclass(frozen=True)
class Reply:
    """What became of one request."""

    outcome: list[Any] | Error  # a result for each input, or the refusal
    fingerprint: str | None = None  # of the server that answered
    unknown_share: float = 0  # of the inputs' tokens, those that are <unk>


@dataclass(frozen=True)
class Input:
    index: int  # in the caller's own list
    entries: Entries


@dataclass
class Request:
    inputs: list[Input]
    future: Future[Any] | None = None


class Stream:
    """One call of `encode`, `decode`, `rerank` or `tokenize`."""

    def __init__(
        self,
        model: "Methods",
        route: Route,
        options: Mapping[str, Any],
        inputs: Iterable[Entries],
        fingerprint: str | None = None,
        count: int | None = None,
    ) -> None:
        """All replies must come from a model with the `fingerprint`, or else with that of the first reply.

        `count` is the number of inputs, if it is known.
        """
        self._model = model
        self._route = route
        shared = dict(options)
        edits = self._plain_edits(shared.pop("edits")) if isinstance(shared.get("edits"), list) else None
        try:
            self._options = {name: to_plain(name, value) for name, value in shared.items()}
        except BadValue as bad:
            raise model._refusal(str(bad), bad.name) from None
        self.unknown_share = 0.0  # in the latest request that was answered
        self._edits = None
        if edits and ("text" in options or "input_ids" in options):  # the inputs are this one source's targets
            self._options["edits"] = edits
        elif edits:
            self._edits = Edits(edits)
            if count is not None:
                self._check_edited_inputs(count)
        self._num_read = 0
        self._unread = enumerate(inputs)
        self._fingerprint = fingerprint
        self._max_inputs = model._max_inputs()
        self._inputs_per_request = self._max_inputs
        # In the order of the inputs. An error stands in the place of the input that it refuses.
        self._line: deque[Request | Error] = deque()

    def outcomes(self) -> Generator[Any, None, None]:
        """Yields each input's result, or the `Error` that refuses it. An error about no one input is raised.

        bfloat16 tensors are their bits, as uint16. The result of a reranked text is its score.
        """
        try:
            self._keep_busy()
            while self._line:
                outcomes = self._settle_first()
                self._keep_busy()
                yield from outcomes
            if self._edits:
                self._check_edited_inputs(self._num_read)
        finally:  # also on Ctrl-C, and when the caller stops reading
            for request in self._line:
                if isinstance(request, Request) and request.future is not None:
                    request.future.cancel()

    def _keep_busy(self) -> None:
        for place in range(NUM_UNDER_WAY):
            if place == len(self._line) and not self._read_request():
                return
            request = self._line[place]
            if isinstance(request, Request) and request.future is None:
                columns = {name: [item.entries[name] for item in request.inputs] for name in request.inputs[0].entries}
                if self._edits:
                    columns["edits"] = self._edits.of_request([item.index for item in request.inputs])
                request.future = self._model._submit(self._route, self._options | columns)

    def _read_request(self) -> bool:
        """Add the next inputs to the line. False if there were none."""
        inputs: list[Input] = []
        refusal = None
        size = 0
        for index, entries in islice(self._unread, self._inputs_per_request):
            self._num_read += 1
            try:
                plain = {name: to_plain(name, value) for name, value in entries.items()}
            except BadValue as bad:
                refusal = self._model._refusal(bad.fault, bad.name, index)
                break
            inputs.append(Input(index, plain))
            size += size_of(plain)
            if self._edits:
                size += self._edits.size_of_input(index)
            if size >= REQUEST_CHARACTERS:
                break
        if inputs:
            self._line.append(Request(inputs))
        if refusal:
            self._line.append(refusal)
        return bool(inputs or refusal)

    def _settle_first(self) -> list[Any]:
        """Wait for the first in line. If it is a request that is refused, its parts take its place."""
        first = self._line[0]
        if isinstance(first, Error):
            return [self._line.popleft()]
        assert first.future is not None
        reply = self._model._receive(self._route, first.future)
        self._line.popleft()
        if reply.fingerprint is not None:
            self._check_same_model(reply.fingerprint)
        if isinstance(reply.outcome, Error):
            self._line.extendleft(reversed(self._split(first.inputs, reply.outcome)))
            return []
        self.unknown_share = reply.unknown_share
        grown = max(self._inputs_per_request, 2 * len(first.inputs))
        self._inputs_per_request = min(grown, self._max_inputs)
        return reply.outcome

    def _check_same_model(self, fingerprint: str) -> None:
        self._fingerprint = self._fingerprint or fingerprint
        if results_part(fingerprint) != results_part(self._fingerprint):
            cause = "The server changed its model or its settings during this call, and the results would mix the two."
            raise ServerError(f"{cause} Start again.", code="model_changed")

    def _plain_edits(self, edits: Iterable[Any]) -> list[Any]:
        plain = []
        for place, edit in enumerate(edits):
            try:
                plain.append(to_plain("edits", edit))
            except BadValue as bad:
                raise self._edit_refusal(place, f"This {bad.fault}") from None
        return plain

    def _edit_refusal(self, place: int, cause: str) -> Error:
        error = self._model._refusal(cause, "edits")
        error.edit = place
        return error

    def _check_edited_inputs(self, num_inputs: int) -> None:
        assert self._edits is not None
        if beyond := self._edits.first_beyond(num_inputs):
            place, index = beyond
            raise self._edit_refusal(place, f"input is {brief(index)}, and the last text is {num_inputs - 1}.")

    def _split(self, inputs: list[Input], error: Error) -> list[Request | Error]:
        if self._edits and error.edit is not None:
            error.edit = self._edits.places([item.index for item in inputs])[error.edit]
        if error.index is not None:
            before, after = inputs[: error.index], inputs[error.index + 1 :]
            error.index = inputs[error.index].index  # the engine counts from the start of the request
            # The rest goes in halves too, or each of many refusals would have all of it tokenized again.
            return [*_halves(before), error, *_halves(after)]
        if error.code not in SIZE_CODES:
            raise error
        if len(inputs) > 1:
            self._inputs_per_request = len(inputs) // 2
            return [*_halves(inputs)]
        [only] = inputs
        shared_size = size_of(self._options) + (self._edits.size_for_all() if self._edits else 0)
        options_fill_the_body = error.code == "body_too_large" and shared_size > size_of(only.entries)
        if error.param in self._options or options_fill_the_body:
            raise error
        error.index = only.index
        error.cause = f"was refused. {error.cause}"
        return [error]


def results_part(model_id: str) -> str:
    """The part of a server's `X-Model-Id` that decides results. What follows the hyphen stands for its limits."""
    return model_id.partition("-")[0]


def _halves(inputs: list[Input]) -> list[Request]:
    middle = len(inputs) // 2
    return [Request(half) for half in (inputs[:middle], inputs[middle:]) if half]
