"""The batcher and its choice of batches, with a toy model whose output identifies its input."""

import queue
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5serve.engine.queue.batcher import Batcher
from t5serve.engine.queue.scheduling import Waiting, choose_batch
from t5serve.errors import RequestError

WAIT = 30


class Toy:
    """Upper-cases its items. Each batch is announced, and then held until the test lets it finish."""

    def __init__(self):
        self.started, self.gate = queue.Queue(), threading.Semaphore(0)
        self.batcher = Batcher(self.run, max_tokens=10, max_queue_tokens=200)

    def run(self, items):
        self.started.put(items)
        assert self.gate.acquire(timeout=WAIT)
        if "boom" in items:
            raise MemoryError
        return [item.upper() for item in items]

    def running(self):
        return self.started.get(timeout=WAIT)

    def step(self):
        self.gate.release()
        return self.running()

    def finish(self):
        self.gate.release(1000)


@pytest.fixture
def toy():
    toy = Toy()
    yield toy
    toy.finish()
    toy.batcher.close()


def test_a_lone_request_starts_at_once_and_later_ones_share_a_batch(toy):
    first = toy.batcher.submit(["a"])
    assert toy.running() == ["a"]
    later = [toy.batcher.submit(items) for items in (["b", "cc"], ["d"])]
    assert sorted(toy.step()) == ["b", "cc", "d"]
    toy.finish()
    assert [future.result(WAIT) for future in (first, *later)] == [["A"], ["B", "CC"], ["D"]]


def test_a_short_request_waits_only_for_the_batch_in_progress(toy):
    large = toy.batcher.submit([letter * 10 for letter in "abcdef"])
    toy.running()
    toy.batcher.submit(["q"])
    assert toy.step() == ["q"]
    toy.finish()
    assert large.result(WAIT) == [letter * 10 for letter in "ABCDEF"]


def test_a_stream_of_short_requests_does_not_starve_a_long_text(toy):
    toy.batcher.submit(["first"])
    toy.running()
    toy.batcher.submit(["x" * 100])
    batches = []
    for _ in range(4):
        toy.batcher.submit(["short"])
        batches.append(toy.step())
    assert ["x" * 100] in batches


def test_a_failed_batch_fails_only_the_request_at_fault(toy):
    toy.batcher.submit(["first"])
    toy.running()
    good, bad = toy.batcher.submit(["fine"]), toy.batcher.submit(["boom"])
    assert toy.step() == ["fine", "boom"]
    toy.finish()
    assert good.result(WAIT) == ["FINE"]
    with pytest.raises(RequestError, match="Inference failed"):
        bad.result(WAIT)


def test_a_caller_that_leaves_a_shared_batch_harms_nobody_and_its_rest_is_dropped(toy):
    toy.batcher.submit(["first"])
    toy.running()
    stays, leaves = toy.batcher.submit(["stays"]), toy.batcher.submit(["goes1", "goes2", "goes3"])
    assert toy.step() == ["stays", "goes3"]
    leaves.cancel()
    toy.batcher.submit(["next"])
    assert toy.step() == ["next"]
    toy.finish()
    toy.batcher.close()
    assert stays.result(WAIT) == ["STAYS"]
    assert toy.started.empty()


def test_closing_finishes_accepted_work_and_refuses_more(toy):
    accepted = toy.batcher.submit(["a" * 10, "b" * 10])
    toy.finish()
    toy.batcher.close()
    assert accepted.result(0) == ["A" * 10, "B" * 10]
    with pytest.raises(RequestError, match="stopped"):
        toy.batcher.submit(["late"])


@settings(derandomize=True)
@given(st.lists(st.lists(st.integers(1, 900), min_size=1).map(sorted), min_size=1), st.integers(0, 1000))
def test_a_batch_is_never_empty_and_keeps_to_its_budget_unless_it_is_one_text(requests, overtaken):
    counts, _ = choose_batch([Waiting(lengths, sum(lengths)) for lengths in requests], 768, overtaken)
    batch = [length for place, count in counts.items() for length in requests[place][-count:]]
    assert len(batch) == 1 or 0 < len(batch) * max(batch) <= 768
