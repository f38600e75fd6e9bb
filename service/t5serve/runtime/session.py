"""A bundle's encoder and decoder, loaded on the device that was asked for."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import safetensors.numpy

from t5serve.bundle.folder import BIAS, DECODER, ENCODER, Bundle
from t5serve.bundle.manifest import Architecture, Precision
from t5serve.errors import SetupError
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.cuda import Cuda, find_gpu
from t5serve.runtime.decoder import DecoderGraph
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.encoder import EncoderGraph
from t5serve.runtime.format1 import Format1Decoder, Format1Encoder
from t5serve.runtime.gpu import NoCuda
from t5serve.runtime.graph import Graph
from t5serve.runtime.interface import DecoderRunner, EncoderRunner
from t5serve.runtime.layout import AttentionBias
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.probe import check_probe
from t5serve.runtime.recovery import Recovery, WatchedDecoder, WatchedEncoder

log = logging.getLogger("t5serve")


@dataclass
class Session:
    encoder: EncoderRunner
    decoder: DecoderRunner | None
    tuning: Tuning
    provider: str
    kernels: str
    threads: int


def check_device(device: str, precision: Precision) -> None:
    """Refuse a device that cannot work, before an export that may take minutes."""
    if device.startswith("cuda"):
        try:
            find_gpu(device, precision)
        except NoCuda as obstacle:
            raise _refusal(device, obstacle) from None


def open_session(bundle: Bundle, options: DeviceOptions) -> Session:
    if options.device != "cpu":
        try:
            return load_on(Cuda(bundle.manifest, options), bundle)
        except NoCuda as obstacle:
            if options.device != "auto":
                raise _refusal(options.device, obstacle) from None
            log.info("Device: cpu, because %s", obstacle)
    return load_on(Cpu(bundle.manifest, options), bundle)


def load_on(device: Device, bundle: Bundle) -> Session:
    manifest = bundle.manifest
    graphs = [Graph(bundle, ENCODER, manifest.precision, device)]
    encoder = _encoder_on(graphs[0], bundle, device.tuning)
    decoder = None
    if manifest.decoding:
        graphs.append(Graph(bundle, DECODER, manifest.decoding.precision, device))
        decoder = _decoder_on(graphs[1], bundle, manifest.decoding.architecture, device.tuning)
    kernels = device.kernels.instruction_set if device.kernels else "stock"
    session = Session(encoder, decoder, device.tuning, device.provider, kernels, device.threads)
    if isinstance(device, Cuda) and manifest.probe:
        return _watched(session, Recovery(graphs, partial(check_probe, session, manifest.probe)))
    return session


def _encoder_on(graph: Graph, bundle: Bundle, tuning: Tuning) -> EncoderRunner:
    arch = bundle.manifest.architecture
    if bundle.manifest.format_version == 1:
        assert tuning.tiling is not None
        return Format1Encoder(graph, arch, tuning.tiling)
    return EncoderGraph(graph, arch, read_bias(bundle, "encoder", arch), tuning.tiling)


def _decoder_on(graph: Graph, bundle: Bundle, arch: Architecture, tuning: Tuning) -> DecoderRunner:
    if bundle.manifest.format_version == 1:
        return Format1Decoder(graph, arch)
    return DecoderGraph(graph, arch, read_bias(bundle, "decoder", arch), tuning.tiling)


def _watched(session: Session, recovery: Recovery) -> Session:
    watched = replace(session, encoder=WatchedEncoder(session.encoder, recovery))
    if session.decoder:
        watched.decoder = WatchedDecoder(session.decoder, recovery)
    return watched


def read_bias(bundle: Bundle, stack: str, arch: Architecture) -> AttentionBias:
    if not arch.num_buckets:
        return AttentionBias.none(arch)
    stored = safetensors.numpy.load(bundle.read(BIAS))
    tables = stored[f"{stack}.tables"].swapaxes(1, 2)  # one for each layer, or one that all share
    by_layer = np.broadcast_to(tables, (arch.num_layers, arch.num_heads, arch.num_buckets))
    return AttentionBias(np.ascontiguousarray(by_layer), stored[f"{stack}.lookup"].astype(np.int64))


def _refusal(device: str, obstacle: NoCuda) -> SetupError:
    return SetupError(f"--device {device} was asked for, but {obstacle}")
