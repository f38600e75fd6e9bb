"""What the tests do with a bundle on the stub GPU. This module runs where only the server's packages are installed."""

import contextlib
import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime

from t5serve.bundle.folder import Bundle
from t5serve.bundle.manifest import Manifest
from t5serve.check.report import check_host
from t5serve.engine.engine import Engine
from t5serve.engine.limits import Limits
from t5serve.engine.mono_t5 import MonoT5
from t5serve.engine.requests import DecodeRequest, EncodeRequest, RerankRequest
from t5serve.engine.tasks.pads import apply_mask
from t5serve.errors import SetupError
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.cuda import PROVIDER, Cuda, find_gpu
from t5serve.runtime.decoder import DecoderInput
from t5serve.runtime.edits import SiteEdit
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.graph import Graph
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.packing import tap_names, tap_width
from t5serve.runtime.session import Session, load_on, open_session
from tests.cuda_stub import device

# Around the multiples of 4, 8, 16 and 32 that kernels want, and the lengths at which a tile is added.
LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 301, 1023, 1024, 1025, 1536, 1537]
SOURCES_AND_TARGETS = [(1, 1), (7, 8), (8, 7), (9, 16), (16, 17), (33, 32), (64, 31), (301, 16), (1025, 1025)]


def on_gpu(folder: Path, **options) -> Session:
    return open_session(Bundle.open(folder), DeviceOptions(device="cuda", **options))


def open_engine(folder: Path, session: Session, **limits) -> Engine:
    with patch("t5serve.engine.info.version", return_value="0"):  # t5serve is on the path here, but not installed
        return Engine(Bundle.open(folder), session, Limits(**limits), MonoT5(rerank_labels="5,6"))


def pooled(length: int) -> EncoderInput:
    return EncoderInput(np.ones(length, np.int64), taps=(), mean_rows=slice(0, length))


def steered(arch, length: int) -> EncoderInput:
    """Every site gets one vector at all tokens."""
    edits = []
    for site in tap_names(("hidden_states", "head_outputs", "ffn_activations"), arch.num_layers):
        width = tap_width(site, arch)
        edits.append(SiteEdit(site, width, slice(0, width), None, np.ones((1, width), np.float32), adds=True))
    return replace(pooled(length), edits=edits)


def step(cache, position: int, num_tokens: int, encoding=None) -> DecoderInput:
    ids = np.ones(num_tokens, np.int64)
    return DecoderInput(cache, position, ids, encoding, ids[:, None], num_best=5)


def recorded(runner, batch) -> device.Record:
    with device.recording() as record:
        runner.run(batch)
    return record


def error_of(function, *arguments) -> str | None:
    try:
        function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@dataclass
class Sweep:
    operators_on_cpu: set[str] = field(default_factory=set)
    encoder: dict[int, device.Record] = field(default_factory=dict)  # by the longest text's length
    internals: device.Record | None = None
    edited: device.Record | None = None  # as encoder[301], with edits in its longer text
    # By the lengths of a source and a target: a whole target, and then one more token beside a shorter sequence.
    scoring: dict[tuple[int, int], device.Record] = field(default_factory=dict)
    stepping: dict[tuple[int, int], device.Record] = field(default_factory=dict)


def sweep_all(folders: dict[str, Path]) -> dict[str, Sweep | str]:
    """A bundle that fails gives its error."""
    results = {}
    for name, folder in folders.items():
        try:
            results[name] = sweep(folder)
        except Exception as error:
            results[name] = repr(error)
    return results


def sweep(folder: Path) -> Sweep:
    result = Sweep()
    session = _open_noting_placement(folder, result.operators_on_cpu)
    arch = Bundle.open(folder).manifest.architecture
    longest = arch.max_length or max(LENGTHS)
    for length in LENGTHS:
        if length <= longest:
            result.encoder[length] = recorded(session.encoder, [pooled(length), pooled(length // 2 + 1)])
    head_mask = np.zeros((arch.num_layers, arch.num_heads), np.float32)
    tapped = EncoderInput(
        np.ones(21, np.int64), ("encoding", "keys.1"), head_mask=head_mask, key_positions=np.arange(13)
    )
    result.internals = recorded(session.encoder, [tapped, pooled(9)])
    result.edited = recorded(session.encoder, [steered(arch, 301), pooled(151)])

    for source, target in SOURCES_AND_TARGETS if session.decoder else []:
        if max(source, target + 1) > longest:
            continue
        encoding = np.zeros((source, arch.d_model), np.float32)
        cache = session.decoder.open_cache(source, target + 1)
        other = session.decoder.open_cache(1, 2)
        session.decoder.run([step(other, 0, 1, encoding[:1])])
        result.scoring[source, target] = recorded(session.decoder, [step(cache, 0, target, encoding)])
        result.stepping[source, target] = recorded(session.decoder, [step(cache, target, 1), step(other, 1, 1)])
    return result


def _open_noting_placement(folder: Path, operators_on_cpu: set[str]) -> Session:
    load = onnxruntime.InferenceSession

    def load_and_note(model, options, *arguments, **keywords):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        loaded = load(model, options, *arguments, **keywords)
        for part in loaded.get_provider_graph_assignment_info():
            if part.ep_name != "CUDAExecutionProvider":
                operators_on_cpu.update(node.op_type for node in part.get_nodes())
        return loaded

    with patch.object(onnxruntime, "InferenceSession", load_and_note):
        return on_gpu(folder)


@dataclass
class Footprint:
    weights: int  # bytes on the GPU after the load
    host_peak: int  # during the load
    host_after: int
    batch: device.Record
    uneven_batch: device.Record
    masked_batch: device.Record


def footprint(folder: Path, num_texts: int, length: int) -> Footprint:
    before = _resident_bytes("VmRSS")
    session = on_gpu(folder)
    host = (_resident_bytes("VmHWM") - before, _resident_bytes("VmRSS") - before)
    weights = device.allocated()
    batch = recorded(session.encoder, [pooled(length)] * num_texts)
    uneven_batch = recorded(session.encoder, [pooled(length), pooled(9)])
    return Footprint(weights, *host, batch, uneven_batch, recorded(session.encoder, _masked_texts(folder, length)))


def _masked_texts(folder: Path, length: int) -> list[EncoderInput]:
    """As the engine makes them: with pads on the right, with pads on the left, and with holes."""
    bundle = Bundle.open(folder)
    bias = load_bias_tables(bundle)["encoder"]
    positions = np.arange(length)
    texts = []
    for mask in (positions < 27, positions >= length - 27, positions % 3 > 0):
        text = EncoderInput(np.where(mask, 5, 0))
        texts.append(apply_mask(text, mask, bundle.manifest.architecture, bias, len(texts), reads_pads=True))
    assert [len(text.ids) < length for text in texts] == [True, True, False]
    return texts


def _resident_bytes(entry: str) -> int:
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index(f"{entry}:") + 1]) * 1024


def opening(folder: Path, device_name: str, free_bytes: int | None) -> str:
    """The log, and the refusal or the provider."""
    handler = BufferingHandler(capacity=100)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if free_bytes is not None:
        device.leave_free(free_bytes)
    try:
        outcome = open_session(Bundle.open(folder), DeviceOptions(device=device_name)).provider
    except SetupError as error:
        outcome = str(error)
    return "\n".join([*(record.getMessage() for record in handler.buffer), outcome])


def running_out_of_memory(folder: Path) -> dict[str, object]:
    """The encoder's arena holds all the memory, and then the decoder needs some."""
    session = on_gpu(folder)
    session.encoder.run([pooled(1000)] * 32)
    held = device.allocated()
    device.leave_free(0)
    batch = [step(session.decoder.open_cache(1000, 1000), 0, 1000, np.zeros((1000, 96), np.float32))]
    first = error_of(session.decoder.run, batch)
    freed = held - device.allocated()
    return {"first": first, "freed": freed, "second": error_of(session.decoder.run, batch)}


def encoding_after_a_flood_of_sequences(folder: Path) -> dict[str, object]:
    """Requests want far more KV cache than the GPU has. Then the encoder runs out of memory, and runs again."""
    device.leave_free(64 * 2**20)
    session = on_gpu(folder)
    held_at_load = device.allocated()
    flood = DecodeRequest(input_ids=[[5] * 100] * 8, target_ids=[[5] * 1500] * 8)
    with open_engine(folder, session, max_queue_tokens=10**9) as engine, ThreadPoolExecutor(6) as threads:
        num_decoded = sum(map(len, threads.map(engine.run, [flood] * 6)))
    return {
        "cache tokens": session.tuning.cache_tokens,
        "decoded": num_decoded,
        "too large": error_of(session.encoder.run, [pooled(1000)] * 64),
        "still held": device.allocated() - held_at_load,
        "usual": error_of(session.encoder.run, [pooled(128)] * (session.tuning.max_batch_tokens // 128)),
    }


def reranking(folder: Path, sized_for: Manifest) -> dict[str, object]:
    """The batches and the KV cache are sized for a deeper model than the one in the folder."""
    cuda = Cuda(sized_for, DeviceOptions(device="cuda"))
    session = load_on(cuda, Bundle.open(folder))
    request = RerankRequest(query="a cat", texts=["the cat " * 200] * 64, truncate=True)
    runs = []
    run = Graph.run

    def noting_its_tokens(graph, outputs, inputs, caches=None):
        runs.append(("decoder" if caches else "encoder", len(inputs["input_ids"])))
        return run(graph, outputs, inputs, caches)

    with open_engine(folder, session, max_length=200) as engine, patch.object(Graph, "run", noting_its_tokens):
        engine.run(request)
    return {"runs": runs, "cache tokens": session.tuning.cache_tokens}


def math_modes(folder: Path) -> set[int]:
    """The cuBLAS math modes under which the encoder multiplies."""
    record = recorded(on_gpu(folder).encoder, [pooled(8)])
    mode = 0
    modes = set()
    for event in record.events:
        if event.name == "cublasSetMathMode":
            mode = event.size
        elif event.name == "cublasGemmEx":  # the one for 16 bits
            modes.add(mode)
    return modes


def encoding_in_little_memory(folder: Path) -> tuple[int, list[int]]:
    """How many texts were answered, and the sizes of the batches that were tried."""
    session = on_gpu(folder)
    with patch.object(session.encoder, "run", wraps=session.encoder.run) as run:
        device.leave_free(4 * 2**20)
        with open_engine(folder, session) as engine:
            results = engine.run(EncodeRequest(input_ids=[[id_] * 200 for id_ in range(5, 37)]))
    return len(results), [len(call.args[0]) for call in run.call_args_list]


def failing(folder: Path) -> dict[str, object]:
    session = on_gpu(folder)
    outcomes = {"bad batch": error_of(session.encoder.run, [replace(pooled(4), taps=["no such tap"])])}
    with open_engine(folder, session) as engine:
        device.fail_fatally()
        outcomes["fatal"] = error_of(session.encoder.run, [pooled(4)])
        outcomes["request"] = error_of(lambda: engine.run(EncodeRequest(text="a cat")))
        outcomes["alive"] = engine.alive
    return outcomes


def refusal_of_gpu(machine: str = "x86_64", driver_version: int = 13000) -> str | None:
    device.set_driver_version(driver_version)
    with patch("platform.machine", return_value=machine):
        return error_of(find_gpu, "cuda", "fp32")


def decoding_in_three_threads(folder: Path, with_lock: bool) -> device.Record:
    bundle = Bundle.open(folder)
    cuda = Cuda(bundle.manifest, DeviceOptions(device="cuda"))
    if not with_lock:
        cuda.binding_lock = contextlib.nullcontext()
    decoder = load_on(cuda, bundle).decoder
    encoding = np.zeros((9, bundle.manifest.architecture.d_model), np.float32)
    device.slow_launches(50)
    run = onnxruntime.InferenceSession.run_with_iobinding

    def run_after_a_pause(*arguments):
        time.sleep(0.002)  # between the uploads and their run, for another thread to take their stream
        run(*arguments)

    def decode(_):
        cache = decoder.open_cache(len(encoding), 1)
        for _ in range(40):
            decoder.run([step(cache, 0, 1, encoding)])

    with (
        patch.object(onnxruntime.InferenceSession, "run_with_iobinding", run_after_a_pause),
        device.recording() as record,
        ThreadPoolExecutor(3) as threads,
    ):
        list(threads.map(decode, range(3)))
    return record


def settings_of_graphs(folder: Path) -> list[dict[str, object]]:
    """What onnxruntime says of each graph that it has loaded."""
    session = on_gpu(folder)
    loaded = [found for found in gc.get_objects() if isinstance(found, onnxruntime.InferenceSession)]
    del session  # it kept them alive until here
    return [
        {"tf32": graph.get_provider_options()[PROVIDER]["use_tf32"], "falls back": graph._enable_fallback}
        for graph in loaded
    ]


def checking(folder: Path) -> str | None:
    return error_of(check_host, Bundle.open(folder), DeviceOptions(device="cuda"))


def batches_that_meet(folder: Path) -> str | None:
    """Neither of two batches runs until the other is ready to."""
    session = on_gpu(folder, max_batch_tokens=100)
    run = session.encoder.run
    both = threading.Barrier(2, timeout=20)

    def run_together(texts):
        both.wait()
        return run(texts)

    with patch.object(session.encoder, "run", run_together), open_engine(folder, session) as engine:
        return error_of(lambda: engine.run(EncodeRequest(input_ids=[[5] * 90, [6] * 90])))
