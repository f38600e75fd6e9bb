"""The scheduler goes by each step's estimate of its work. These tests count what real steps and real planning do."""

from unittest.mock import patch

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.outputs.tensors import Tensors
from t5serve.engine.requests import DecodeRequest, EncodeRequest, RerankRequest
from t5serve.engine.tasks import edits
from t5serve.errors import RequestError
from t5serve.http.context import SIZE_CLASSES
from t5serve.runtime.graph import Graph
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from tests.support.checkpoints import prose
from tests.support.serving import engine_of

IDS = list(range(5, 105))
LONG_TARGET = [7] * 257  # its last step has one token
ATTENTIONS = {"output_attentions": True}
EDIT = {"site": "residual", "layer": 0, "add": [1.0] * 32}
REQUESTS = {
    "an encoding": EncodeRequest(input_ids=IDS),
    "attentions": EncodeRequest(input_ids=IDS, **ATTENTIONS, output_position_bias=True, output_qkv=True),
    "hidden states": EncodeRequest(input_ids=IDS, output_hidden_states=True, output_ffn=True),
    "masked pads": EncodeRequest(input_ids=IDS[:5], pad_to=500, padding="masked", **ATTENTIONS),
    "windows": EncodeRequest(text=prose(200), window=16),
    "a target's attentions": DecodeRequest(input_ids=IDS, target_ids=LONG_TARGET, **ATTENTIONS),
    "a target's bias": DecodeRequest(input_ids=IDS, target_ids=LONG_TARGET, output_position_bias=True),
    "a target's candidates": DecodeRequest(input_ids=IDS, target_ids=LONG_TARGET, candidates=IDS, top_logprobs=50),
    "a prediction's attentions": DecodeRequest(input_ids=[IDS, IDS[:9]], max_new_tokens=20, **ATTENTIONS),
    "reranking": RerankRequest(query="the cat", texts=[prose(40), prose(5)]),
}


@pytest.fixture(scope="module")
def bundle(bundle_of, tiny_checkpoint):
    return bundle_of(tiny_checkpoint, decoder=True)


@pytest.mark.parametrize("name", REQUESTS)
def test_no_batch_does_more_than_its_steps_estimate(bundle, monkeypatch, name):
    """The work is counted from the rows that a graph gets, and the values that numpy writes."""
    estimated = []
    counted = []
    run_batch, run_graph, write = Engine._run_batch, Graph.run, Tensors.write

    def note_estimate(engine, tasks):
        estimated.append(sum(task.step.work for task in tasks))
        counted.append(0)
        return run_batch(engine, tasks)

    def count_rows(graph, outputs, inputs, caches=None):
        num_rows = len(inputs["input_ids"])
        if caches is None:
            counted[-1] += num_rows
        else:
            counted[-1] += model.work.decoder(decoder, num_rows, num_keys=0)
            counted[-1] += model.work.cross_keys_and_values(decoder, len(inputs["source_encoding"]))
        return run_graph(graph, outputs, inputs, caches)

    def count_values(tensors, name, values, at=...):
        counted[-1] += model.work.host(values.size)
        write(tensors, name, values, at)

    monkeypatch.setattr(Engine, "_run_batch", note_estimate)
    session = open_session(Bundle.open(bundle), DeviceOptions(device="cpu", threads=1, max_batch_tokens=10**8))
    with Engine(Bundle.open(bundle), session, Limits(), MonoT5(rerank_labels="5,6")) as engine:  # one batch at a time
        model = engine._model
        decoder = model.manifest.decoding.architecture
        monkeypatch.setattr(Graph, "run", count_rows)
        monkeypatch.setattr(Tensors, "write", count_values)
        tasks, _ = engine.plan(REQUESTS[name])
        promised = sum(task.work for task in tasks)
        engine.submit(tasks).future.result()

    assert min(counted) > 0
    assert np.all(np.array(counted) <= np.array(estimated) * (1 + 1e-9)), (counted, estimated)
    assert sum(counted) <= promised


@pytest.mark.parametrize(
    "fields",
    [
        {"edits": [EDIT | {"positions": [0] * 100_000}]},
        {"edits": [EDIT | {"add": [[1.0] * 32] * 2000}]},
        {"head_mask": [[1.0] * 100_000]},
        {"bias_scale": [[1.0] * 100_000]},
        {"layers": [0] * 1000, "text": ["a"] * 40},
    ],
    ids=lambda fields: next(iter(fields)),
)
@pytest.mark.parametrize("kind", [EncodeRequest, DecodeRequest])
def test_a_request_with_many_numbers_is_not_planned_on_the_event_loop(kind, fields):
    assert kind(text="a").tokenize_cost() < SIZE_CLASSES[0] <= kind(**{"text": "a"} | fields).tokenize_cost()


MANY_EDITS = {"text": [""] * 100, "pad_to": 64, "padding": "masked", "edits": [EDIT | {"positions": IDS[:50]}] * 8}


def test_an_edits_positions_are_checked_once_for_each_length_of_text(bundle):
    with engine_of(bundle) as engine, patch.object(np, "bincount", wraps=np.bincount) as check:
        engine.plan(EncodeRequest(**MANY_EDITS))

    assert check.call_count == 8


def test_checking_edits_stops_when_the_caller_leaves(bundle):
    def leave_after_two_edits(num_bytes):
        if read_edit.call_count == 2:
            raise RequestError("caller_left", "The caller has left.")

    with (
        engine_of(bundle) as engine,
        patch.object(edits, "_read_edit", wraps=edits._read_edit) as read_edit,
        pytest.raises(RequestError, match="has left"),
    ):
        engine.plan(EncodeRequest(**MANY_EDITS), leave_after_two_edits)

    assert read_edit.call_count == 2
