"""A bundle's encoder and decoder, loaded on the device that was asked for."""

import logging
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from t5serve.bundle.folder import BIAS, DECODER, ENCODER, Bundle
from t5serve.bundle.manifest import Architecture, Precision
from t5serve.errors import SetupError
from t5serve.runtime.cpu import Cpu
from t5serve.runtime.cuda import Cuda, NoCuda, check_cuda
from t5serve.runtime.decoder import DecoderGraph
from t5serve.runtime.device import Device, Tuning
from t5serve.runtime.encoder import EncoderGraph
from t5serve.runtime.format1 import Format1Decoder, Format1Encoder
from t5serve.runtime.graph import Graph
from t5serve.runtime.interface import DecoderRunner, EncoderRunner
from t5serve.runtime.layout import AttentionBias
from t5serve.runtime.options import DeviceOptions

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
            check_cuda(precision)
        except NoCuda as obstacle:
            raise _refusal(device, obstacle) from None


def open_session(bundle: Bundle, options: DeviceOptions) -> Session:
    if options.device != "cpu":
        try:
            session = load_on(Cuda(bundle.manifest, options), bundle)
        except NoCuda as obstacle:
            if options.device != "auto":
                raise _refusal(options.device, obstacle) from None
            log.info("Device: cpu, because %s", obstacle)
        else:
            log.info("Device: cuda, which onnxruntime could start.")
            return session
    return load_on(Cpu(bundle.manifest, options), bundle)


def load_on(device: Device, bundle: Bundle) -> Session:
    kernels = device.kernels.instruction_set if device.kernels else "stock"
    encoder = _load_encoder(device, bundle)
    return Session(encoder, _load_decoder(device, bundle), device.tuning, device.provider, kernels, device.threads)


def _load_encoder(device: Device, bundle: Bundle) -> EncoderRunner:
    arch = bundle.manifest.architecture
    tiling = device.tuning.tiling
    graph = Graph(bundle, ENCODER, bundle.manifest.precision, device)
    if bundle.manifest.format_version == 1:
        assert tiling is not None
        return Format1Encoder(graph, arch, tiling)
    return EncoderGraph(graph, arch, read_bias(bundle, "encoder", arch), tiling)


def _load_decoder(device: Device, bundle: Bundle) -> DecoderRunner | None:
    decoding = bundle.manifest.decoding
    if decoding is None:
        return None
    arch = decoding.architecture
    graph = Graph(bundle, DECODER, decoding.precision, device)
    if bundle.manifest.format_version == 1:
        return Format1Decoder(graph, arch)
    return DecoderGraph(graph, arch, read_bias(bundle, "decoder", arch), device.tuning.tiling)


def read_bias(bundle: Bundle, stack: str, arch: Architecture) -> AttentionBias:
    if not arch.num_buckets:
        return AttentionBias.none(arch)
    stored = safetensors.numpy.load(bundle.read(BIAS))
    tables = stored[f"{stack}.tables"].swapaxes(1, 2)  # one for each layer, or one that all share
    by_layer = np.broadcast_to(tables, (arch.num_layers, arch.num_heads, arch.num_buckets))
    return AttentionBias(np.ascontiguousarray(by_layer), stored[f"{stack}.lookup"].astype(np.int64))


def _refusal(device: str, obstacle: NoCuda) -> SetupError:
    return SetupError(f"--device {device} was asked for, but {obstacle}")
