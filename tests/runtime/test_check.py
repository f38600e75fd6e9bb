"""`t5serve check` passes on a sound host, and fails on one that is made to give wrong numbers."""

import re
import subprocess
import sys

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.check import report
from t5serve.errors import SetupError
from t5serve.runtime.graph import Graph
from t5serve.runtime.options import DeviceOptions

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from t5serve.cli import main; main()"


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_it_passes_on_a_cpu_without_torch(bundle_of, tiny_checkpoint, precision):
    bundle = bundle_of(tiny_checkpoint, precision=precision, decoder=True)
    command = [sys.executable, "-c", WITHOUT_TORCH, "check", bundle, "--device", "cpu"]
    result = subprocess.run(command, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    passed = re.findall(r"^  (\w+) .* ok$", result.stdout, re.MULTILINE)
    assert passed == ["transformers", "lengths", "batches", "padding", "internals", "decoder"]
    assert re.search(r"Speed: [1-9][\d,]* tokens a second", result.stdout)
    assert re.search(r"Peak memory: [1-9][\d,]* MiB", result.stdout)
    assert "against CPUExecutionProvider with stock kernels" in result.stdout


def scales_long_texts(inputs, outputs):
    if len(inputs["input_ids"]) > 1000 and "encoding" in outputs:
        outputs["encoding"] *= 1.01


def loses_one_key(inputs, outputs):
    if "keys.1" in outputs:
        outputs["keys.1"][3, 0] = np.nan


def shifts_the_scores(inputs, outputs):
    if "scores" in outputs:
        outputs["scores"] += 0.1


@pytest.mark.parametrize(
    ("fault", "case"), [(scales_long_texts, "lengths"), (loses_one_key, "internals"), (shifts_the_scores, "decoder")]
)
def test_it_names_the_case_that_a_device_gets_wrong(bundle_of, tiny_checkpoint, monkeypatch, fault, case):
    run = Graph.run

    def faulty_run(graph, wanted, inputs, *caches):
        outputs = run(graph, wanted, inputs, *caches)
        if "query_rows" not in inputs:  # so on the native kernels
            fault(inputs, outputs)
        return outputs

    monkeypatch.setattr(Graph, "run", faulty_run)
    monkeypatch.setattr(report, "TIMED_SECONDS", 0.01)
    bundle = Bundle.open(bundle_of(tiny_checkpoint, precision="fp32", decoder=True))
    with pytest.raises(SetupError, match=f"wrong numbers: {case} went over the limit"):
        report.check_host(bundle, DeviceOptions(device="cpu"))
