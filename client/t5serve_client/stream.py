"""Split any number of inputs into requests, keep two in flight, and yield each input's result or error in order."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from t5serve_client.backend import Backend, Route, Submission
from t5serve_client.edits import EditRouter
from t5serve_client.errors import Error, ServerError, brief
from t5serve_client.inputs import CHARACTERS_PER_NUMBER, Entries, InvalidValue, to_plain
from t5serve_client.nested import size_of
from t5serve_client.request_size import RequestSize

# Requests of about this size keep the engine's batches full, and cost little to send again.
REQUEST_CHARACTERS = 65536
CHARACTERS_PER_INPUT = 3  # its quotes and its comma
# While one request's results are read, the engine works on the next.
NUM_IN_FLIGHT = 2
# A request with fewer inputs may not get these errors. Only the engine can tell a reply's size, since only it has the
# tokenizer. And inference fails when one text is too long for the device's memory.
SIZE_CODES = ("body_too_large", "response_too_large", "too_many_inputs", "input_too_long", "inference_failed")
FORKED = "This iteration was started in another process, which gets its replies. Call iter_encode again after the fork."


@dataclass(frozen=True)
class Input:
    index: int  # in the caller's own list
    entries: Entries


@dataclass
class Request:
    inputs: list[Input]  # those that have had no result yet
    submission: Submission | None = None


class Stream:
    """One call of `encode`, `decode`, `rerank` or `tokenize`."""

    def __init__(
        self,
        backend: Backend,
        route: Route,
        options: Mapping[str, Any],
        inputs: Iterable[Entries],
        count: int | None = None,
    ) -> None:
        """`count` is the number of inputs, if it is known. Raises `InvalidValue` for an option."""
        self._backend = backend
        self._route = route
        shared = dict(options)
        edits = self._plain_edits(shared.pop("edits")) if isinstance(shared.get("edits"), list) else None
        self._options = {name: to_plain(name, value) for name, value in shared.items()}
        self._edits = None
        if edits and ("text" in options or "input_ids" in options):  # the inputs are this one source's targets
            self._options["edits"] = edits
        elif edits:
            self._edits = EditRouter(edits)
            if count is not None:
                self._check_edited_inputs(count)

        self.unknown_share = 0.0  # in the latest reply
        self._model_id: str | None = None  # of the first reply
        self._process_id = os.getpid()
        self._unread = enumerate(inputs)
        self._num_read = 0
        self._request_size = RequestSize(max_inputs=backend._max_inputs, num_inputs=backend._max_inputs)
        # In the order of the inputs. An error stands for the one input that it is about.
        self._pending: deque[Request | Error] = deque()

    def outcomes(self) -> Generator[Any, None, None]:
        """Yield each input's result, or its `Error`. An error that is about no one input is raised."""
        try:
            self._submit_ahead()
            while self._pending:
                if os.getpid() != self._process_id:
                    raise Error(FORKED, "unavailable")
                outcomes = self._receive_next()
                self._submit_ahead()
                yield from outcomes
            if self._edits:
                self._check_edited_inputs(self._num_read)
        finally:  # also on Ctrl-C, and when the caller stops reading
            if os.getpid() == self._process_id:  # a forked child would shut its parent's sockets
                for request in self._pending:
                    if isinstance(request, Request) and request.submission is not None:
                        request.submission.cancel()

    def _submit_ahead(self) -> None:
        for position in range(NUM_IN_FLIGHT):
            if position == len(self._pending) and not self._read_request():
                return
            request = self._pending[position]
            if isinstance(request, Error) or request.submission is not None:
                continue
            if excess := request.inputs[self._request_size.num_inputs :]:
                del request.inputs[self._request_size.num_inputs :]
                self._pending.insert(position + 1, Request(excess))
            request.submission = self._backend._submit(self._route, self._fields_of(request.inputs))

    def _fields_of(self, inputs: list[Input]) -> dict[str, Any]:
        columns: dict[str, list[Any]] = {}
        for item in inputs:
            for name, value in item.entries.items():
                columns.setdefault(name, []).append(value)
        if self._edits:
            columns["edits"] = self._edits.for_request([item.index for item in inputs])
        return self._options | columns

    def _read_request(self) -> bool:
        """Add the caller's next inputs to the pending ones. False if there were none."""
        inputs: list[Input] = []
        error = None
        size = 0
        for index, entries in islice(self._unread, self._request_size.num_inputs):
            self._num_read += 1
            try:
                for name, value in entries.items():
                    entries[name] = to_plain(name, value)
            except InvalidValue as invalid:
                error = self._backend._invalid_value(invalid.reason, invalid.name, index)
                break
            inputs.append(Input(index, entries))
            size += CHARACTERS_PER_INPUT + size_of(entries, CHARACTERS_PER_NUMBER)
            if self._edits:
                size += self._edits.size_for_input(index)
            if size >= REQUEST_CHARACTERS:
                break
        if inputs:
            self._pending.append(Request(inputs))
        if error:
            self._pending.append(error)
        return bool(inputs or error)

    def _receive_next(self) -> list[Any]:
        """Wait for the next outcomes. There are none if the first pending request has to be sent again."""
        request = self._pending[0]
        if isinstance(request, Error):
            return [self._pending.popleft()]
        assert request.submission is not None
        reply = request.submission.receive()
        if reply.model_id:
            self._check_same_model(reply.model_id)
        if isinstance(reply.outcome, Error):
            self._pending.popleft()
            self._pending.extendleft(reversed(self._retries(request.inputs, reply.outcome)))
            return []
        self.unknown_share = reply.unknown_share
        self._request_size.record_success(len(request.inputs))
        del request.inputs[: len(reply.outcome)]
        if not request.inputs:
            self._pending.popleft()
        return reply.outcome

    def _retries(self, inputs: list[Input], error: Error) -> list[Request | Error]:
        """What replaces a failed request. Raises if the error is the fault of no input, nor of their number."""
        if self._edits and error.edit is not None:
            error.edit = self._edits.indices_for([item.index for item in inputs])[error.edit]
        if error.index is not None:
            before, after = inputs[: error.index], inputs[error.index + 1 :]
            error.index = inputs[error.index].index  # the engine counts from the start of the request
            # The rest goes in halves, or each of many errors would have all of it tokenized again.
            return [*_halves(before), error, *_halves(after)]
        if error.code not in SIZE_CODES:
            raise error
        if len(inputs) > 1:
            self._request_size.record_too_large(len(inputs))
            return [Request(inputs)]
        [only] = inputs
        if error.param in self._options or (error.code == "body_too_large" and self._options_outweigh(only)):
            raise error
        error.index = only.index
        error.cause = f"was refused. {error.cause}"
        return [error]

    def _options_outweigh(self, item: Input) -> bool:
        """Whether what goes into every request is larger than this input."""
        shared = list(self._options.values())
        if self._edits:
            shared += self._edits.for_request([])
        shared_size = sum(size_of(value, CHARACTERS_PER_NUMBER) for value in shared)
        return shared_size > size_of(item.entries, CHARACTERS_PER_NUMBER)

    def _check_same_model(self, model_id: str) -> None:
        self._model_id = self._model_id or model_id
        if model_id != self._model_id:
            cause = "The server changed its model or its settings during this call, and the results would mix the two."
            raise ServerError(f"{cause} Start again.", code="model_changed")

    def _plain_edits(self, edits: Iterable[Any]) -> list[Any]:
        plain = []
        for edit_index, edit in enumerate(edits):
            try:
                plain.append(to_plain("edits", edit))
            except InvalidValue as invalid:
                raise self._invalid_edit(edit_index, f"This {invalid.reason}") from None
        return plain

    def _check_edited_inputs(self, num_inputs: int) -> None:
        assert self._edits is not None
        if out_of_range := self._edits.first_out_of_range(num_inputs):
            edit_index, index = out_of_range
            raise self._invalid_edit(edit_index, f"input is {brief(index)}, and the last text is {num_inputs - 1}.")

    def _invalid_edit(self, edit_index: int, cause: str) -> Error:
        error = self._backend._invalid_value(cause, "edits")
        error.edit = edit_index
        return error


def _halves(inputs: list[Input]) -> list[Request]:
    middle = len(inputs) // 2
    return [Request(half) for half in (inputs[:middle], inputs[middle:]) if half]
