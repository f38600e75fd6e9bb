"""What the tests do on the stub GPU. This module runs where only the server's packages are installed."""

import numpy as np
import onnxruntime

from tests.cuda_stub import device


def open_graph(graph: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # some runs are meant to fail
    return onnxruntime.InferenceSession(graph, options, providers=["CUDAExecutionProvider"], enable_fallback=False)


def record_run(graph: bytes, inputs: dict[str, np.ndarray]) -> device.Record:
    session = open_graph(graph)
    with device.recording() as record:
        session.run(None, inputs)
    return record


def error_of_run(session: onnxruntime.InferenceSession, inputs: dict[str, np.ndarray]) -> str | None:
    try:
        session.run(None, inputs)
    except Exception as error:
        return str(error)
    return None


def errors_as_the_gpu_fails(graph: bytes, inputs: dict[str, np.ndarray]) -> dict[str, str | None]:
    session = open_graph(graph)
    errors = {}
    device.leave_free(0)
    errors["no memory"] = error_of_run(session, inputs)
    device.leave_free(2**30)
    errors["memory again"] = error_of_run(session, inputs)
    device.fail_fatally()
    errors["fatal"] = error_of_run(session, inputs)
    return errors
