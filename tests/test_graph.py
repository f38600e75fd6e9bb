"""The readable attention in torch and the fused one in the graph are the same function."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from t5serve.runtime.bundle import Bundle
from t5serve.runtime.layout import Tiling, lay_out
from t5serve.runtime.session import NO_ROWS, Session, tap_names
from t5serve_export.attention import Layout
from t5serve_export.weights import build_encoder, read_tensors
from tests.reference import assert_close, reference


@pytest.mark.parametrize("lengths", [[1], [9, 4, 17], [33, 32]])
@pytest.mark.parametrize("tiling", [Tiling(64, 64, 1), Tiling(8, 8, 1), Tiling(8, 5, 1), Tiling(16, 16, 16)], ids=str)
def test_torch_and_the_graph_match_transformers_under_any_tiling(tiny_checkpoint, tiny_bundle, lengths, tiling):
    texts = [np.random.default_rng(length).integers(384, size=length) for length in lengths]
    expected = np.concatenate([reference(tiny_checkpoint, text.tolist())["encoding"] for text in texts])

    bundle = Bundle.open(tiny_bundle)
    arch = bundle.manifest.architecture
    encoder = build_encoder(arch, read_tensors([tiny_checkpoint / "model.safetensors"]))
    encoding, _ = encoder(
        torch.from_numpy(np.concatenate(texts)),
        Layout(**{name: torch.from_numpy(array) for name, array in lay_out(lengths, tiling).items()}),
        torch.ones(arch.num_layers, sum(lengths), arch.num_heads, 1),
        dict.fromkeys(tap_names(arch.num_layers), torch.from_numpy(NO_ROWS)),
    )
    assert_close(encoding, expected)

    session = Session(bundle, "cpu")
    session.tuning = replace(session.tuning, tiling=tiling)
    assert_close(session.run(texts, [None] * len(texts), {})["encoding"], expected)
