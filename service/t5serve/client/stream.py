"""Cut any number of inputs into requests, keep two under way, and give back each input's outcome in order."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import orjson

from t5serve.client.backend import Backend, Pending, Route
from t5serve.client.inputs import Entries, Unsendable, entry_to_json, to_json
from t5serve.errors import Error

# Requests of about this size keep the engine's batches full, and cost little to send again.
REQUEST_BYTES = 65536
# While one request's results are read, the engine works on the next.
NUM_UNDER_WAY = 2
# Fewer inputs may get past these. Only the engine can tell a reply's size, since only it has the tokenizer.
# And inference fails when one text is too long for the device's memory.
SIZE_CODES = ("body_too_large", "response_too_large", "too_many_inputs", "input_too_long", "inference_failed")


@dataclass(frozen=True)
class Input:
    index: int  # in the caller's own list
    entries: dict[str, bytes]  # as JSON


@dataclass
class Request:
    inputs: list[Input]
    pending: Pending | None = None


class Stream:
    """One call of `encode`, `decode` or `rerank`."""

    def __init__(self, backend: Backend, route: Route, options: Mapping[str, Any], inputs: Iterable[Entries]) -> None:
        self._backend = backend
        self._route = route
        self._options = self._write_options(options)
        self._unread = enumerate(inputs)
        self._max_inputs = backend.max_inputs()
        self._inputs_per_request = self._max_inputs
        # In the order of the inputs. An error stands in the place of the input that it refuses.
        self._line: deque[Request | Error] = deque()

    def outcomes(self) -> Generator[Any, None, None]:
        """Yields each input's result, or the `Error` that refuses it. An error about no one input is raised."""
        try:
            self._keep_busy()
            while self._line:
                outcomes = self._settle_first()
                self._keep_busy()
                yield from outcomes
        finally:  # also on Ctrl-C, and when the caller stops reading
            for request in self._line:
                if isinstance(request, Request) and request.pending is not None:
                    request.pending.cancel()

    def results(self) -> Generator[Any, None, None]:
        """The same, but the first refusal is raised, at its turn."""
        with closing(self.outcomes()) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Error):
                    raise outcome
                yield outcome

    def _keep_busy(self) -> None:
        self._submit_first_ones()
        while len(self._line) < NUM_UNDER_WAY and self._read_request():
            self._submit_first_ones()

    def _read_request(self) -> bool:
        """Add the next inputs to the line. False if there were none."""
        inputs: list[Input] = []
        refusal = None
        num_bytes = 0
        for index, entries in islice(self._unread, self._inputs_per_request):
            try:
                inputs.append(self._write_input(index, entries))
            except Error as error:
                refusal = error
                break
            num_bytes += sum(map(len, inputs[-1].entries.values()))
            if num_bytes >= REQUEST_BYTES:
                break
        if inputs:
            self._line.append(Request(inputs))
        if refusal:
            self._line.append(refusal)
        return bool(inputs or refusal)

    def _submit_first_ones(self) -> None:
        for request in islice(self._line, NUM_UNDER_WAY):
            if isinstance(request, Request) and request.pending is None:
                request.pending = self._backend.submit(self._route, self._write_body(request.inputs))

    def _settle_first(self) -> list[Any]:
        """Wait for the first in line. If it is a request that fails, its parts take its place."""
        first = self._line[0]
        if isinstance(first, Error):
            return [self._line.popleft()]
        assert first.pending is not None
        try:
            results = first.pending.result()
        except Error as error:
            parts = self._split(first.inputs, error)
            self._line.popleft()
            self._line.extendleft(reversed(parts))
            return []
        self._line.popleft()
        first.pending = None  # or the traceback of an earlier split would keep these results in memory
        grown = max(self._inputs_per_request, 2 * len(results))
        self._inputs_per_request = min(grown, self._max_inputs)
        return results

    def _split(self, inputs: list[Input], error: Error) -> list[Request | Error]:
        if error.index is not None:
            before, after = inputs[: error.index], inputs[error.index + 1 :]
            # The rest goes in halves too, or each of many refusals would have all of it tokenized again.
            return [*_halves(before), _renumber(error, inputs[error.index].index), *_halves(after)]
        if error.code not in SIZE_CODES:
            raise error
        if len(inputs) == 1:
            return [_renumber(error, inputs[0].index)]
        self._inputs_per_request = len(inputs) // 2
        return [*_halves(inputs)]

    def _write_options(self, options: Mapping[str, Any]) -> dict[str, orjson.Fragment]:
        written = {}
        for name, value in options.items():
            try:
                written[name] = orjson.Fragment(to_json(value))
            except Unsendable as fault:
                raise self._backend.refusal(f"{name} {fault}", name) from None
        return written

    def _write_input(self, index: int, entries: Entries) -> Input:
        written = {}
        for name, value in entries.items():
            try:
                written[name] = entry_to_json(name, value)
            except Unsendable as fault:
                error = self._backend.refusal(f"Input {index} {fault}", name)
                error.index = index
                raise error from None
        return Input(index, written)

    def _write_body(self, inputs: list[Input]) -> bytes:
        body: dict[str, object] = dict(self._options)
        for name in inputs[0].entries:
            body[name] = [orjson.Fragment(item.entries[name]) for item in inputs]
        return orjson.dumps(body)


def _halves(inputs: list[Input]) -> list[Request]:
    middle = len(inputs) // 2
    return [Request(half) for half in (inputs[:middle], inputs[middle:]) if half]


def _renumber(error: Error, index: int) -> Error:
    """The engine counts inputs from the start of a request, and the caller from the start of the call."""
    engines_name = f"Input {error.index or 0}"
    if str(error).startswith(engines_name):
        error.args = (f"Input {index}" + str(error).removeprefix(engines_name),)
    error.index = index
    return error
