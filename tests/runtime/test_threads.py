"""Each model in a process has the threads that it asked for."""

import psutil
import torch

from t5serve.runtime.kernels import usable_kernels
from t5serve_export.graph.functions import Linear
from t5serve_export.graph.weights import to_panels
from tests.runtime.operators import load_operator
from tests.support.serving import wait_until


def load_model(threads):
    """One native operator is all of it, so no other can give its threads work."""
    inputs = {"x": torch.ones(512, 512).numpy(), "panels": None}
    weights = {"panels": to_panels(torch.ones(512, 512))}
    attributes = {"shape": [512, 512], "width": 512, "activation": 0, "may_round_inputs": 0, "pad_tolerance": 0.0}
    return load_operator(usable_kernels()[0], Linear(), inputs, weights, threads, **attributes)


def seconds_by_thread():
    return {thread.id: thread.user_time for thread in psutil.Process().threads()}


def test_a_later_model_with_one_thread_takes_none_from_an_earlier_one():
    load_model(threads=1)  # onnxruntime starts any threads of its own
    before = seconds_by_thread()
    run_earlier = load_model(threads=2)
    [helper] = seconds_by_thread().keys() - before.keys()
    run_later = load_model(threads=1)

    def helper_has_worked():
        run_earlier()
        run_later()
        return seconds_by_thread()[helper] >= 0.05

    assert wait_until(helper_has_worked, seconds=20)
