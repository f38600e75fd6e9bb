"""A bundle's encoder and decoder, loaded on the device that was asked for, and checked there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from t5serve.bundle.folder import DECODER, ENCODER, Bundle
from t5serve.bundle.manifest import Precision, Probe
from t5serve.errors import SetupError
from t5serve.runtime.arrays import Floats, Integers
from t5serve.runtime.bias import load_bias_tables
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.cuda import Cuda, find_gpu
from t5serve.runtime.decoder import DecoderGraph, DecoderInput
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.encoder import EncoderGraph, EncoderInput
from t5serve.runtime.gpu import NoCuda
from t5serve.runtime.graph import Graph
from t5serve.runtime.options import DeviceOptions

log = logging.getLogger("t5serve")


@dataclass
class Session:
    encoder: EncoderGraph
    decoder: DecoderGraph | None
    tuning: Tuning
    provider: str
    kernels: str
    threads: int

    def score_first_tokens(self, texts: Sequence[EncoderInput], start_id: int, scored_ids: Integers) -> list[Floats]:
        """For each text, the log-probabilities of the given ids in the decoder's first step. This passes no queue."""
        assert self.decoder is not None
        steps = []
        for output in self.encoder.run(texts):
            cache = self.decoder.open_cache(len(output["encoding"]), 1)
            steps.append(DecoderInput(cache, 0, np.array([start_id]), output["encoding"], scored_ids[None]))
        outputs = self.decoder.run(steps)
        for step in steps:
            step.cache.release()
        return [output.scores for output in outputs]


def check_device(device: str, precision: Precision) -> None:
    """Refuse a device that cannot work, before an export that may take minutes."""
    if device.startswith("cuda"):
        try:
            find_gpu(device, precision)
        except NoCuda as reason:
            raise _cuda_error(device, reason) from None


def open_session(bundle: Bundle, options: DeviceOptions) -> Session:
    if options.device != "cpu":
        try:
            return load_on(Cuda(bundle.manifest, options), bundle)
        except NoCuda as reason:
            if options.device != "auto":
                raise _cuda_error(options.device, reason) from None
            log.info("Device: cpu, because %s", reason)
    return load_on(Cpu(options), bundle)


def load_on(device: Device, bundle: Bundle) -> Session:
    manifest = bundle.manifest
    tiling = device.tuning.tiling
    bias_tables = load_bias_tables(bundle)
    graph = Graph(bundle, ENCODER, manifest.precision, device)
    encoder = EncoderGraph(graph, manifest.architecture, bias_tables.get("encoder"), tiling)
    decoder = None
    if decoding := manifest.decoding:
        graph = Graph(bundle, DECODER, decoding.precision, device)
        decoder = DecoderGraph(graph, decoding.architecture, bias_tables.get("decoder"), tiling)
        if device.tuning.cache_tokens is not None:
            try:
                decoder.reserve_cache(device.tuning.cache_tokens)
            except MemoryError:
                raise NoCuda("its memory ran out while the KV cache was being reserved.") from None
    kernels = device.kernels.instruction_set if device.kernels else "stock"
    return Session(encoder, decoder, device.tuning, device.provider, kernels, device.threads)


def check_probe(session: Session, probe: Probe) -> None:
    """Refuse a device that misses the bundle's reference vectors. As the first run, this also warms the session."""
    try:
        error = probe_error(session, probe)
    except Exception as cause:
        raise SetupError(f"The model does not run on {session.provider}: {cause}") from None
    if not error <= probe.tolerance:
        raise SetupError(
            f"On {session.provider} the model's results are {error:.1%} off its reference vectors, and the limit is "
            f"{probe.tolerance:.1%}. Try another --precision or --device."
        )


def probe_error(session: Session, probe: Probe) -> float:
    """The largest distance of a mean encoding from its reference, as a share of the reference's length."""
    texts = []
    for ids in probe.input_ids:
        texts.append(EncoderInput(np.array(ids, np.int64), taps=(), mean_rows=slice(0, len(ids))))
    means = np.stack([output["mean"] for output in session.encoder.run(texts)])
    distances = np.linalg.norm(means - probe.means, axis=1)
    return float((distances / np.linalg.norm(probe.means, axis=1)).max())


def _cuda_error(device: str, reason: NoCuda) -> SetupError:
    return SetupError(f"--device {device} was asked for, but {reason}")
