"""The queue and its choice of batches, with a toy model whose output identifies its input."""

import queue
import threading
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5serve.engine.queue.scheduling import Job, schedule
from t5serve.engine.queue.workers import Queue
from t5serve.engine.tasks.task import Step
from t5serve.errors import DeviceLost, RequestError
from t5serve.runtime.cpu import STOCK_TILING
from t5serve.runtime.device import Tuning

WAIT = 30
# A request of up to 10 letters is small.
TUNING = Tuning(max_batch_tokens=30, num_bulk_batches=1, tiling=None)
MAX_WAITING = 200


class Word:
    """A task whose work is its length."""

    def __init__(self, text, index=0, num_steps=1, held_bytes=0, cache_tokens=0, group=None):
        self.text = text
        self.index = index
        self.output = ""
        self.step = Step(group, len(text), len(text), cache_tokens)
        self.work = num_steps * len(text)
        self.held_bytes = held_bytes
        self.cache_tokens = cache_tokens
        self.is_released = False

    def take_step(self):
        self.output += self.text.upper()
        self.step = replace(self.step, cache_tokens=0)
        if len(self.output) == self.work:
            self.step = None

    def release(self):
        self.is_released = True


@dataclass
class Request:
    words: list[Word]
    job: Job

    def outputs(self):
        self.job.future.result(WAIT)
        return [word.output for word in self.words]


@dataclass
class Batch:
    texts: list[str]
    finished: threading.Event


class Toy:
    """Upper-cases its words. Each batch is announced, and then held until the test lets it finish."""

    def __init__(self, tuning=TUNING):
        self.batches = []
        self._started = queue.Queue()
        self._holds = True
        self.queue = Queue(self._run, tuning, MAX_WAITING)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish_all()
        self.queue.close()

    def submit(self, *texts, max_held_bytes=1000, **options):
        words = [Word(text, index, **options) for index, text in enumerate(texts)]
        job = Job(words, max_held_bytes)
        self.queue.submit(job)
        return Request(words, job)

    def started(self):
        return self._started.get(timeout=WAIT)

    def occupy(self, text):
        """The running batch of one more request, which keeps its lane busy."""
        self.submit(text)
        return self.started()

    def after(self, batch):
        batch.finished.set()
        return self.started()

    def finish_all(self):
        self._holds = False
        for batch in self.batches:
            batch.finished.set()

    def _run(self, words):
        batch = Batch([word.text for word in words], threading.Event())
        self.batches.append(batch)
        self._started.put(batch)
        if self._holds:
            assert batch.finished.wait(WAIT)
        if "lost" in batch.texts:
            raise DeviceLost
        if "boom" in batch.texts or batch.texts.count("big") > 2:
            raise MemoryError
        for word in words:
            word.take_step()
        return [None] * len(words)


@pytest.fixture
def toy():
    with Toy() as toy:
        yield toy


def test_a_lone_request_starts_at_once_and_later_ones_share_a_batch(toy):
    first = toy.occupy("a")
    assert first.texts == ["a"]
    later = [toy.submit("b", "cc"), toy.submit("d")]
    assert toy.after(first).texts == ["cc", "b", "d"]
    toy.finish_all()
    assert [request.outputs() for request in later] == [["B", "CC"], ["D"]]


def test_a_short_text_does_not_wait_for_a_long_one_to_end(toy):
    long = toy.occupy("x" * 500)
    short = toy.submit("q")
    toy.started().finished.set()
    assert short.outputs() == ["Q"]
    assert not long.finished.is_set()


def test_a_stream_of_short_texts_does_not_hold_up_a_long_one(toy):
    toy.occupy("first")
    toy.submit("short")
    assert toy.occupy("x" * 500).texts == ["x" * 500]


def test_the_smallest_request_passes_a_crowd_of_small_ones_but_not_the_first_in_line(toy):
    first = toy.occupy("first")
    for letter in "abc":
        toy.submit(letter * 10)
    toy.submit("m" * 5)
    toy.submit("q")
    second = toy.after(first)
    assert second.texts == ["a" * 10, "q"]
    assert toy.after(second).texts == ["b" * 10, "m" * 5]


def test_large_requests_take_steps(toy):
    batch = toy.occupy("x" * 30)
    toy.submit(*["a" * 30] * 3)
    toy.submit(*["b" * 30] * 2)
    letters = ""
    for _ in range(5):
        batch = toy.after(batch)
        letters += batch.texts[0][0]
    assert letters == "ababa"


def test_as_many_bulk_batches_run_at_once_as_the_device_has_room_for():
    with Toy(replace(TUNING, num_bulk_batches=2)) as toy:
        toy.submit(*[letter * 30 for letter in "abc"])
        running = [toy.started(), toy.started()]
        assert toy.occupy("q").texts == ["q"]  # and not the third
        assert toy.after(running[0]).texts == ["c" * 30]


def test_steps_of_different_groups_never_share_a_batch(toy):
    first = toy.occupy("first")
    for text, group in (("a", "encoder"), ("b", "decoder"), ("c", "encoder")):
        toy.submit(text, group=group)
    second = toy.after(first)
    assert (second.texts, toy.after(second).texts) == (["a", "c"], ["b"])


def test_sequences_start_only_as_their_memory_comes_free(toy):
    toy.finish_all()
    request = toy.submit("a", "b", "c", num_steps=2, held_bytes=5, max_held_bytes=10)
    assert request.outputs() == ["AA", "BB", "CC"]
    assert [batch.texts for batch in toy.batches] == [["a", "b"], ["a", "b"], ["c"], ["c"]]
    assert all(word.is_released for word in request.words)


def test_a_request_takes_about_half_of_a_fixed_kv_cache():
    with Toy(replace(TUNING, cache_tokens=50)) as toy:
        toy.finish_all()
        assert toy.submit(*"abcd", num_steps=2, cache_tokens=10).outputs() == ["AA", "BB", "CC", "DD"]
    assert [batch.texts for batch in toy.batches] == [["a", "b", "c"]] * 2 + [["d"]] * 2


def test_short_sequences_do_not_keep_a_long_one_out_of_the_kv_cache():
    with Toy(replace(TUNING, cache_tokens=50)) as toy:
        toy.submit("a", num_steps=2, cache_tokens=10)
        batch = toy.started()
        toy.submit("long", cache_tokens=50)
        toy.submit("b", cache_tokens=10)
        for texts in (["a"], ["long"], ["b"]):
            batch = toy.after(batch)
            assert batch.texts == texts


def test_a_caller_that_leaves_holds_its_kv_cache_until_its_running_step_ends():
    with Toy(replace(TUNING, cache_tokens=50)) as toy:
        leaves = toy.submit("x" * 30, num_steps=2, cache_tokens=50)
        running = toy.started()
        leaves.job.future.cancel()
        toy.submit("b", cache_tokens=10)
        encoding = toy.occupy("no cache")
        assert encoding.texts == ["no cache"]
        encoding.finished.set()
        assert toy.after(running).texts == ["b"]
        assert leaves.words[0].is_released


def test_a_batch_that_runs_out_of_memory_runs_again_in_halves(toy):
    toy.finish_all()
    assert toy.submit(*["big"] * 8).outputs() == ["BIG"] * 8
    assert [len(batch.texts) for batch in toy.batches] == [8, 4, 2, 2, 4, 2, 2]


def test_a_failed_batch_fails_only_the_request_at_fault_and_names_its_input(toy):
    first = toy.occupy("first")
    good = toy.submit("fine")
    bad = toy.submit("a", "boom")
    assert toy.after(first).texts == ["fine", "boom", "a"]
    toy.finish_all()
    assert good.outputs() == ["FINE"]
    with pytest.raises(RequestError) as refusal:
        bad.outputs()
    assert (refusal.value.code, refusal.value.index) == ("inference_failed", 1)


def test_a_lost_device_fails_all_that_waits_and_is_not_tried_again(toy):
    lost = toy.occupy("lost")
    waiting = toy.submit("later")
    lost.finished.set()
    with pytest.raises(RequestError, match="stopped"):
        waiting.outputs()
    assert not toy.queue.alive
    assert len(toy.batches) == 1


def test_a_caller_that_leaves_a_shared_batch_harms_nobody_and_its_rest_is_dropped(toy):
    first = toy.occupy("x" * 30)
    stays = toy.submit("s" * 15)
    leaves = toy.submit("a" * 15, "b" * 15, "c" * 15, num_steps=2)
    assert toy.after(first).texts == ["s" * 15, "a" * 15]
    leaves.job.future.cancel()
    toy.finish_all()
    toy.queue.close()
    assert stays.outputs() == ["S" * 15]
    assert len(toy.batches) == 2
    assert leaves.words[0].is_released


def test_two_bulk_requests_shut_out_a_third_but_no_smaller_one(toy):
    toy.occupy("x" * 30)
    bulk = ["b" * 30] * 50
    accepted = [toy.submit(*bulk), toy.submit(*bulk)]
    with pytest.raises(RequestError, match="queue is at its limit"):
        toy.submit(*bulk)
    accepted += [toy.submit("small"), toy.submit("m" * 25)]
    toy.finish_all()
    assert [len(request.outputs()) for request in accepted] == [50, 50, 1, 1]


def test_only_small_requests_fill_the_queue_for_a_small_one(toy):
    toy.occupy("x" * 30)
    toy.occupy("first")
    for _ in range(MAX_WAITING // 20):
        toy.submit("m" * 20)
    with pytest.raises(RequestError, match="queue is at its limit"):
        toy.submit("m" * 20)
    for _ in range(MAX_WAITING // 10):
        toy.submit("s" * 10)
    with pytest.raises(RequestError, match="queue is at its limit"):
        toy.submit("s")


def test_closing_finishes_accepted_work_and_refuses_more(toy):
    accepted = toy.submit("a" * 30, "b" * 30)
    toy.finish_all()
    toy.queue.close()
    assert [word.output for word in accepted.words] == ["A" * 30, "B" * 30]
    with pytest.raises(RequestError, match="stopped"):
        toy.submit("late")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 900), min_size=1), min_size=1), st.booleans())
def test_a_batch_is_never_empty_and_keeps_to_its_budget_unless_it_is_one_text(requests, pads):
    waiting = [Job([Word("x" * length) for length in lengths], max_held_bytes=1) for lengths in requests]
    tuning = replace(TUNING, max_batch_tokens=768, tiling=STOCK_TILING if pads else None)
    batch = schedule(waiting, {"express": 0, "bulk": 0}, tuning, cache_tokens=0)
    lengths = [len(task.text) for _, task in batch.tasks]
    num_rows = len(lengths) * max(lengths) if pads else sum(lengths)
    assert len(lengths) == 1 or num_rows <= 768
