"""The readable attention in torch and the fused one in the graph are the same function."""

from dataclasses import replace

import numpy as np
import pytest

from t5serve.bundle.folder import Bundle
from t5serve.bundle.source import Source
from t5serve.runtime.graph import Text
from t5serve.runtime.layout import Tiling
from t5serve.runtime.session import Session
from t5serve_export.checkpoint.finding import fetch_checkpoint
from t5serve_export.checkpoint.weights import load_encoder
from t5serve_export.verify.torch_session import TorchSession
from tests.support.reference import assert_close, reference


@pytest.mark.parametrize("lengths", [[1], [9, 4, 17], [33, 32]])
@pytest.mark.parametrize("tiling", [Tiling(64, 64, 1), Tiling(8, 8, 1), Tiling(8, 5, 1), Tiling(16, 16, 16)], ids=str)
def test_torch_and_the_graph_match_transformers_under_any_tiling(tiny_checkpoint, tiny_bundle, lengths, tiling):
    texts = [Text(np.random.default_rng(length).integers(384, size=length), length) for length in lengths]
    expected = np.concatenate([reference(tiny_checkpoint, text.ids.tolist())["encoding"] for text in texts])
    bundle = Bundle.open(tiny_bundle)
    encoder = load_encoder(fetch_checkpoint(Source(model=str(tiny_checkpoint))))
    for session in (TorchSession(encoder), Session(bundle, "cpu")):
        session.tuning = replace(session.tuning, tiling=tiling)
        assert_close(session.run(texts, {})["encoding"], expected)
