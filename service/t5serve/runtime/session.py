"""A bundle's encoder and decoder, loaded on a device."""

from dataclasses import dataclass, replace

from t5serve.bundle.folder import DECODER_GRAPH, DECODER_WEIGHTS, GRAPH, WEIGHTS, Bundle
from t5serve.runtime.device import CUDA, STOCK_CPU, Tuning, usable_cpus
from t5serve.runtime.format1 import Format1Decoder, Format1Encoder
from t5serve.runtime.interface import DecoderRunner, EncoderRunner
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.provider import CUDA_PROVIDER, open_graph


@dataclass
class Session:
    encoder: EncoderRunner
    decoder: DecoderRunner | None
    tuning: Tuning
    provider: str
    kernels: str
    threads: int


def open_session(bundle: Bundle, options: DeviceOptions) -> Session:
    manifest = bundle.manifest
    threads = options.threads or usable_cpus()
    files = (bundle.read(GRAPH), WEIGHTS, bundle.read_weights(WEIGHTS))
    graph = open_graph(files, manifest.precision, options.device, threads)
    tuning = CUDA if graph.provider == CUDA_PROVIDER else STOCK_CPU
    tuning = replace(tuning, max_batch_tokens=options.max_batch_tokens or tuning.max_batch_tokens)
    encoder = Format1Encoder(graph, manifest.architecture, tuning.tiling)
    decoder = None
    if manifest.decoding:  # where the encoder is
        device = options.device.replace("auto", "cuda") if graph.provider == CUDA_PROVIDER else "cpu"
        files = (bundle.read(DECODER_GRAPH), DECODER_WEIGHTS, bundle.read_weights(DECODER_WEIGHTS))
        decoder = Format1Decoder(open_graph(files, "fp32", device, threads), manifest.decoding.architecture)
    return Session(encoder, decoder, tuning, graph.provider, "stock", threads)
