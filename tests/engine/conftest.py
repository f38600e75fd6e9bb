"""One tiny model of each kind that the engine treats differently."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from t5serve.bundle.folder import Bundle
from t5serve.runtime.options import DeviceOptions
from t5serve.runtime.session import open_session
from tests.support import checkpoints
from tests.support.reference import seq2seq_of
from tests.support.serving import in_process


@dataclass(frozen=True)
class Tiny:
    model: torch.nn.Module  # transformers', with its decoder if it has one
    bundle: Path
    device: DeviceOptions
    client: httpx.Client

    @property
    def encoder(self):
        return encoder_of(self.model)


def encoder_of(model):
    return model.get_encoder() if model.config.is_encoder_decoder else model


def save_marian(folder):
    sizes = {"d_model": 32, "max_position_embeddings": 600, "init_std": 0.2}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}
    return checkpoints.save_marian(folder, **sizes)


def save_mpnet(folder):
    """It has both absolute positions and a bias."""
    sizes = transformers.AutoConfig.from_pretrained(checkpoints.save_bert(folder)).to_dict()
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = transformers.MPNetConfig(**{name: sizes[name] for name in names}, initializer_range=0.2)
    checkpoints.seeded(transformers.MPNetModel, config).save_pretrained(folder)
    return folder


SAVERS = {
    "umt5": checkpoints.save_umt5,
    "marian": save_marian,
    "mpnet": save_mpnet,
    "bert": checkpoints.save_cross_encoder,
}


@pytest.fixture(scope="package", params=["auto", "stock"])
def family(request, bundle_of, tiny_checkpoint, tmp_path_factory):
    """By name: t5, umt5, marian, mpnet or bert. On the native kernels, and on the stock operators that a GPU runs."""
    device = DeviceOptions(device="cpu", kernels=request.param)

    @cache
    def load(name):
        checkpoint = tiny_checkpoint if name == "t5" else SAVERS[name](tmp_path_factory.mktemp("families") / name)
        if name in ("mpnet", "bert"):
            model = transformers.AutoModel.from_pretrained(checkpoint, attn_implementation="eager")
            bundle = bundle_of(checkpoint)
        else:
            model = seq2seq_of(checkpoint)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
                bundle = bundle_of(checkpoint, decoder=True)
        client = stack.enter_context(in_process(bundle, lambda _: open_session(Bundle.open(bundle), device)))
        return Tiny(model.requires_grad_(False), bundle, device, client)

    with ExitStack() as stack:
        yield load
