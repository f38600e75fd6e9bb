"""On a real GPU, against transformers. tests/cuda_stub has what can be shown without one."""

import numpy as np
import onnxruntime
import pytest
import torch

from t5serve.bundle.folder import Bundle
from t5serve.check.report import check_host
from t5serve.runtime.decoder import DecoderInput
from t5serve.runtime.encoder import EncoderInput
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from tests.support.checkpoints import FLAN_SMALL, prose
from tests.support.reference import assert_close, reference, seq2seq_of, tokenizer_of

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not HAS_CUDA, reason="needs onnxruntime-gpu and a GPU")]

ON_GPU = DeviceOptions(device="cuda")
MAX_MEAN_DISTANCE = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}  # of a token's vector, as a share of its length
MAX_LOGPROB_ERROR = {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.4}


@pytest.fixture(scope="module", params=["fp32", "fp16", "bf16"])
def bundle(bundle_of, request):
    return Bundle.open(bundle_of(FLAN_SMALL, precision=request.param, decoder=True))


def test_the_encoder_matches_transformers(bundle):
    texts = tokenizer_of(FLAN_SMALL)([prose(num_words) for num_words in (0, 6, 70, 1100)]).input_ids
    outputs = open_session(bundle, ON_GPU).encoder.run([EncoderInput(np.array(ids)) for ids in texts])

    for ids, output in zip(texts, outputs, strict=True):
        expected = reference(FLAN_SMALL, ids)["encoding"]
        distances = np.linalg.norm(output["encoding"] - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert distances.mean() <= MAX_MEAN_DISTANCE[bundle.manifest.precision]


def test_the_decoder_matches_transformers(bundle):
    source, target = (torch.tensor([ids]) for ids in tokenizer_of(FLAN_SMALL)([prose(250), prose(14, 1)]).input_ids)
    theirs = seq2seq_of(FLAN_SMALL)(source, labels=target)
    encoding = theirs.encoder_last_hidden_state[0].numpy()
    ids = target[0].numpy()
    shifted = np.append(0, ids[:-1])

    decoder = open_session(bundle, ON_GPU).decoder
    cache = decoder.open_cache(len(encoding), len(ids))
    [most] = decoder.run([DecoderInput(cache, 0, shifted[:-1], encoding, ids[:-1, None])])
    [last] = decoder.run([DecoderInput(cache, len(ids) - 1, shifted[-1:], None, ids[-1:, None])])

    expected = theirs.logits[0].log_softmax(dim=1).gather(1, target.T)
    assert_close(np.concatenate([most.scores, last.scores]), expected, MAX_LOGPROB_ERROR[bundle.manifest.precision])


def test_the_check_passes(bundle, capsys):
    check_host(bundle, ON_GPU)

    assert "MiB on the GPU" in capsys.readouterr().out
