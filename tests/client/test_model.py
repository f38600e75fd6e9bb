"""What `Model` has of its own. test_methods.py has what it shares with `Client`."""

import gc
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest

from t5serve import Error, Model
from t5serve import model as model_module
from t5serve.engine.limits import Limits
from t5serve.engine.queue.scheduling import Job
from tests.support.checkpoints import prose
from tests.support.reference import assert_close
from tests.support.serving import wait_until

HOST_SETTINGS = """
import gc, json, logging, os, signal, sys, warnings
import numpy, psutil

def settings():
    return {
        "variables": dict(os.environ),
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": repr((logging.root.level, logging.root.handlers, logging.getLogger("t5serve").handlers)),
        "collector": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()],
        "threads": [sys.getswitchinterval(), psutil.Process().cpu_affinity()],
        "numbers": [numpy.geterr(), float(numpy.float32(1e-39) * numpy.float32(0.5))],
        "sockets": psutil.Process().net_connections(),
        "heavy": sorted({"torch", "fastapi", "uvicorn", "pyarrow"} & set(sys.modules)),
    }

before = settings()
from t5serve import Model
model = Model(sys.argv[1])
model.encode("the cat", output_attentions=True)
print(json.dumps([before, settings()]))
"""


def test_it_changes_no_setting_of_its_process_but_telemetry_and_needs_no_closing(tiny_bundle):
    command = [sys.executable, "-c", HOST_SETTINGS, tiny_bundle]
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, env=variables)
    assert (result.returncode, result.stderr) == (0, "")
    before, after = json.loads(result.stdout)
    before["variables"]["ORT_DISABLE_TELEMETRY"] = "1"
    assert after == before


def test_importing_the_package_loads_nothing():
    code = "import sys, t5serve; print([name for name in sys.modules if name.startswith(('t5serve.', 'numpy'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_it_takes_the_options_of_serve_and_no_variables(tiny_bundle, monkeypatch):
    monkeypatch.setenv("T5SERVE_MAX_LENGTH", "3")
    with Model(tiny_bundle) as plain, Model(tiny_bundle, max_length=9, truncate=True, threads=1) as cutting:
        assert not plain.encode(prose(50))[0].truncated
        assert len(cutting.encode(prose(50))[0].tokens) == 9


def test_paths_may_be_path_objects_or_start_at_home(tiny_bundle, monkeypatch):
    monkeypatch.setenv("HOME", str(tiny_bundle.parent))
    with Model(f"~/{tiny_bundle.name}") as model:
        assert model.info()["model"] == "tiny"
    with pytest.raises(Error, match="--adapter lora contradicts the bundle"):
        Model(tiny_bundle, adapter=Path("lora"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"presicion": "int8"}, "Did you mean precision"),
        ({"port": 8000}, "'port'"),
        ({"threads": 0}, "threads is 0"),
        ({"precision": "int8"}, "contradicts the bundle"),
    ],
)
def test_a_bad_option_is_named(tiny_bundle, options, message):
    with pytest.raises(Error, match=message):
        Model(tiny_bundle, **options)


def test_a_failed_export_raises_and_does_not_end_the_process(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(Error, match="empty"):
        Model(tmp_path / "empty", cache_dir=tmp_path)


def test_a_servers_limits_do_not_apply(tiny_bundle):
    with Model(tiny_bundle, truncate=True, max_length=3500) as model:
        [result] = model.encode("a " * 600_000, output_attentions=True)
        assert result.attentions.nbytes > Limits().max_response_bytes
        assert len(model.encode(["a"] * 5000, pooling="mean")) == 5000


def test_large_results_come_in_bounded_memory(tiny_bundle, monkeypatch):
    monkeypatch.setattr(model_module, "SLICE_RESULT_BYTES", 2**20)
    with Model(tiny_bundle) as model:
        tracemalloc.start()
        results = model.iter_encode(["a"] * 400, pad_to=100, padding="attended", output_attentions=True)
        total_bytes = sum(result.attentions.nbytes for result in results)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < total_bytes / 8


@pytest.mark.parametrize("options", [{}, {"window": 8}], ids=["whole", "windows"])
def test_a_request_that_runs_in_slices_is_planned_once(tiny_bundle, monkeypatch, options):
    texts = [prose(1 + seed % 9, seed) for seed in range(40)]
    with Model(tiny_bundle) as model:
        expected = model.encode(texts, **options)
        monkeypatch.setattr(model_module, "SLICE_RESULT_BYTES", 4000)
        engine = model._engine
        monkeypatch.setattr(engine, "plan", Mock(wraps=engine.plan))
        monkeypatch.setattr(engine, "submit", Mock(wraps=engine.submit))
        results = model.encode(texts, **options)
    assert engine.plan.call_count == 1
    assert engine.submit.call_count > 3
    field = "window_embeddings" if options else "encoding"
    for result, whole in zip(results, expected, strict=True):
        assert_close(getattr(result, field), getattr(whole, field), 1e-5)


def test_a_text_that_fails_in_a_later_slice_has_the_callers_index(tiny_bundle, monkeypatch):
    monkeypatch.setattr(model_module, "SLICE_RESULT_BYTES", 1000)
    input_ids = [[5 + index, 1] for index in range(20)]
    overflow = {"site": "residual", "layer": 1, "input": 13, "set": [1e8] * 32}
    with Model(tiny_bundle) as model:
        options = {"edits": [overflow], "dtype": "float16", "output_hidden_states": [1]}
        outcomes = list(model.iter_encode(input_ids=input_ids, return_errors=True, **options))
    assert outcomes.pop(13).index == 13
    assert [result.input_ids for result in outcomes] == input_ids[:13] + input_ids[14:]


def test_ctrl_c_stops_a_long_call_and_leaves_the_model_usable(tiny_bundle):
    def endless_texts():
        for count in itertools.count():
            if count == 200:
                threading.Thread(target=signal.pthread_kill, args=(threading.get_ident(), signal.SIGINT)).start()
            yield prose(100)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with Model(tiny_bundle) as model:
        [before] = model.encode("the cat")
        with pytest.raises(KeyboardInterrupt):
            model.encode(endless_texts(), pooling="mean")
        assert_close(model.encode("the cat")[0].encoding, before.encoding, 1e-6)
    signal.signal(signal.SIGINT, previous_handler)


def test_a_closed_model_says_so(tiny_bundle):
    with Model(tiny_bundle) as model:
        results = model.iter_encode([prose(100)] * 2000, pooling="mean")
        next(results)
    for use in (lambda: list(results), lambda: model.encode("a"), model.info):
        with pytest.raises(Error, match="closed"):
            use()


def test_a_model_that_is_dropped_stops_its_threads(tiny_bundle):
    before = set(threading.enumerate())
    results = Model(tiny_bundle).iter_encode(["a", "b"])
    gc.collect()
    assert set(threading.enumerate()) - before
    assert len(list(results)) == 2
    assert not set(threading.enumerate()) - before


def test_a_dropped_model_closes_even_if_its_own_worker_collects_it(tiny_bundle, monkeypatch):
    before = set(threading.enumerate())
    is_dropped = threading.Event()
    hand_back = Job.hand_back
    jobs = []

    def collect_under_the_queues_lock(job, task, error):
        if job not in jobs:
            jobs.append(job)
        if len(jobs) > 2:  # the last request that the caller has sent ahead
            assert is_dropped.wait(60)
            gc.collect()
        hand_back(job, task, error)

    monkeypatch.setattr(Job, "hand_back", collect_under_the_queues_lock)
    gc.disable()
    try:
        model = Model(tiny_bundle)
        model.cycle = (model, results := model.iter_encode(itertools.repeat(prose(100)), pooling="mean"))
        next(results)
        is_alive = weakref.ref(model)
        del model, results
        is_dropped.set()
        wait_until(lambda: not set(threading.enumerate()) - before, seconds=60)
    finally:
        gc.enable()
    assert is_alive() is None


def test_another_process_is_told_to_open_its_own(tiny_bundle):
    def work():
        with pytest.raises(Error, match="Open it in the process that uses it"), model:
            model.encode("a")

    with Model(tiny_bundle) as model:
        worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0
        with pytest.raises(Error, match="give each process a Client"):
            pickle.dumps(model)
        assert len(model.encode("a")) == 1


def test_the_fingerprint_follows_every_setting_that_changes_a_reply(tiny_bundle):
    infos = []
    for options in ({}, {"rerank_labels": "yes,no"}, {"max_length": 9}, {"truncate": True}, {"threads": 1}):
        with Model(tiny_bundle, **options) as model:
            infos.append(model.info())
    assert len({info["fingerprint"] for info in infos}) == 4
    assert len({info["bundle_fingerprint"] for info in infos}) == 1
