"""How a call is split into requests, against a backend whose result for a text is that text."""

import itertools
import random

import pytest

from t5serve import Error
from t5serve.model import FinishedSubmission
from t5serve_client.backend import Backend
from t5serve_client.stream import Stream


class Echo(Backend):
    """It refuses the text "bad", and any request whose texts have more than `max_characters` in all."""

    _max_inputs = 512

    def __init__(self, max_characters=10**9, code="response_too_large"):
        self.max_characters = max_characters
        self.code = code
        self.requests = []
        self.num_too_large = 0

    def _submit(self, route, fields):
        texts = fields["text"]
        self.requests.append(texts)
        if "bad" in texts:
            return FinishedSubmission(Error("is bad, unlike Input 1.", "invalid_value", "text", texts.index("bad")))
        if sum(map(len, texts)) > self.max_characters:
            self.num_too_large += 1
            return FinishedSubmission(Error("That is too much.", self.code))
        return FinishedSubmission(texts)


def outcomes(backend, texts):
    return Stream(backend, "encode", {}, ({"text": text} for text in texts)).outcomes()


def test_requests_grow_again_after_a_split_for_size():
    texts = ["x" * 4000, *map(str, range(6000))]
    backend = Echo(max_characters=4000)
    assert list(outcomes(backend, texts)) == texts
    assert len(backend.requests) <= 40
    assert len(backend.requests[-2]) == 512


@pytest.mark.parametrize("lengths", [[10], range(2, 19)], ids=["equal", "varied"])
def test_a_small_limit_is_learned(lengths):
    texts = ["x" * length for length in random.Random(0).choices(lengths, k=5000)]
    backend = Echo(max_characters=100)
    assert list(outcomes(backend, texts)) == texts
    assert backend.num_too_large < len(backend.requests) / 15
    assert len(backend.requests) < 3 * 500  # with 10 texts in each, there would be 500


def test_long_texts_now_and_then_do_not_keep_requests_small():
    texts = ["x" * 4000, *["x"] * 999] * 20
    backend = Echo(max_characters=4000)
    assert list(outcomes(backend, texts)) == texts
    assert len(backend.requests) < 20 * 60


def test_each_error_replaces_its_inputs_result_and_has_the_callers_index():
    texts = list(map(str, range(2000)))
    faults = {0: "bad", 700: "bad", 701: None, 702: "x" * 9000, 1500: "half \ud83d", 1999: "bad"}
    for index, text in faults.items():
        texts[index] = text
    found = list(outcomes(Echo(max_characters=8000), texts))
    assert len(found) == 2000
    for index, outcome in enumerate(found):
        assert outcome.index == index if index in faults else outcome == texts[index]
    assert str(found[700]) == "Input 700 is bad, unlike Input 1."
    assert str(found[701]) == "Input 701 is None, not a string."
    assert str(found[702]) == "Input 702 was refused. That is too much."


def test_a_text_that_fails_in_inference_is_found():
    before, failed, after = outcomes(Echo(max_characters=5, code="inference_failed"), ["a", "x" * 9, "b"])
    assert (before, failed.index, after) == ("a", 1, "b")


def test_many_errors_do_not_send_the_rest_again_each_time():
    backend = Echo()
    assert [error.index for error in outcomes(backend, ["bad"] * 512)] == list(range(512))
    assert sum(map(len, backend.requests)) < 10 * 512


def test_an_endless_input_is_read_two_requests_ahead():
    backend, numbers = Echo(), itertools.count()
    stream = outcomes(backend, map(str, numbers))
    assert next(stream) == "0"
    assert len(backend.requests) == 3  # the one that is being read, and two for the engine meanwhile
    assert next(numbers) == 3 * 512


def test_requests_in_flight_are_cancelled_when_the_wait_is_interrupted():
    cancelled = []

    class Interrupted:
        def receive(self):
            raise KeyboardInterrupt

        def cancel(self):
            cancelled.append(self)

    backend = Echo()
    backend._submit = lambda route, fields: Interrupted()
    with pytest.raises(KeyboardInterrupt):
        list(outcomes(backend, ["a"] * 5000))
    assert len(set(cancelled)) == 2
