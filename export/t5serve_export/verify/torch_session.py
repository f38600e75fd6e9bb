"""A stand-in for the server's session that runs our encoder in torch.

16-bit arithmetic is checked with it, since onnxruntime's CPU provider computes fp16 in fp32 and cannot load bf16.
"""

from collections.abc import Mapping, Sequence

import torch

from t5serve.runtime import device
from t5serve.runtime.graph import Floats, Integers, Text, make_inputs
from t5serve.runtime.session import DecoderSession
from t5serve_export.graph.trace import as_arguments
from t5serve_export.model.encoder import Encoder


class TorchSession:
    provider = "torch"
    decoder: DecoderSession | None = None

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.tuning = device.CPU

    def run(self, texts: Sequence[Text], taps: Mapping[str, Integers]) -> dict[str, Floats]:
        arch = self.encoder.arch
        with torch.inference_mode():
            encoding, tapped = self.encoder(**as_arguments(arch, make_inputs(arch, self.tuning.tiling, texts, taps)))
        return {"encoding": encoding.numpy()} | {name: tapped[name].numpy() for name in taps}
