"""sentence-transformers checkpoints: modules, prompts and the length limit."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export.checkpoint.loader import fetch_checkpoint
from t5serve_export.verify.samples import PROSE
from tests.support.checkpoints import FLAN_SMALL, prose
from tests.support.reference import assert_close
from tests.support.serving import encode, error_of, in_process

TEXTS = ["Is the bridge open?", "", "  Odd \t spacing ", PROSE]
PROMPTS = {"query": "Represent the question: ", "glued": "re"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    parts = [
        modules.Transformer(FLAN_SMALL, max_seq_length=64),
        modules.Pooling(512, "mean", include_prompt=False),
        modules.Dense(512, 96),
        modules.Normalize(),
    ]
    folder = tmp_path_factory.mktemp("sentence") / "flan"
    SentenceTransformer(modules=parts, prompts=PROMPTS, default_prompt_name="query", device="cpu").save(str(folder))
    return folder


@pytest.fixture(scope="module")
def client(bundle_of, saved):
    with in_process(bundle_of(saved)) as client:
        yield client


def embeddings(client, texts, **fields):
    return np.stack([r["embedding"] for r in encode(client, text=texts, pooling="model", truncate=True, **fields)])


@pytest.mark.parametrize("fields", [{}, {"prompt_name": "glued"}, {"prompt": "Find: "}, {"prompt": ""}], ids=str)
def test_embeddings_match_sentence_transformers(client, saved, fields):
    expected = SentenceTransformer(str(saved), device="cpu").encode(TEXTS, **fields)
    assert_close(embeddings(client, TEXTS, **fields), expected, 1e-5)
    reply = client.post("/v1/embeddings", json={"input": TEXTS, "truncate": True, **fields}).json()
    assert_close([item["embedding"] for item in reply["data"]], expected, 1e-5)


@pytest.mark.slow
def test_sentence_t5_matches_sentence_transformers(bundle_of):
    """Its published weights are in 16 bits, so the reference is told to compute in 32."""
    name = "sentence-transformers/sentence-t5-base"
    reference = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32}).float()
    with in_process(bundle_of(name)) as client:
        assert_close(embeddings(client, TEXTS), reference.encode(TEXTS), 1e-5)


def test_the_checkpoints_length_limit_is_a_default(client):
    assert "limit is 64" in error_of(client.post("/encode", json={"text": PROSE}), 422)["message"]
    assert len(encode(client, text=PROSE, max_length=500)[0]["tokens"]) > 64


def test_the_prompts_tokens_have_no_offsets_and_lie_in_no_span(client):
    text = "Is the bridge open?"
    [result] = encode(client, text=text)
    own = [index for index, offsets in enumerate(result["offsets"]) if offsets != [0, 0]]
    assert "".join(result["tokens"][index] for index in own) == "▁Is▁the▁bridge▁open?"
    assert text[slice(*result["offsets"][own[-3]])] == "bridge"
    [spanned] = encode(client, text=text, spans=[[0, len(text)]], pooling="mean")
    assert_close(spanned["span_embeddings"][0], result["encoding"][own].mean(axis=0), 1e-6)

    [through_modules] = encode(client, text=text, spans=[[0, 6], [7, 13]])
    assert through_modules["span_embeddings"].shape == (2, 96)
    assert_close(np.linalg.norm(through_modules["span_embeddings"], axis=1), [1, 1], 1e-6)


def test_ids_get_no_default_prompt(client):
    assert encode(client, input_ids=[8774, 1])[0]["input_ids"] == [8774, 1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "a", "prompt_name": "passage"}, "glued, query"),
        ({"text": "a", "prompt_name": "query", "prompt": "x"}, "not both"),
        ({"input_ids": [1], "prompt": "x"}, "no prompt"),
        ({"text": "a", "prompt": PROSE, "truncate": True, "pooling": "model"}, "leave no others"),
        ({"text": ["a"] * 2000, "prompt": " " * 10**5}, "before every text"),
    ],
)
def test_a_bad_prompt_is_explained(client, fields, cause):
    assert cause in error_of(client.post("/encode", json=fields), 422)["message"]


def test_the_older_layout_with_every_pooling_mode(bundle_of, tiny_checkpoint, tmp_path):
    """As sentence-t5 and GTR are published: flags for modes, and a Dense with no bias in a .bin."""
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "older")
    flags = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    paths = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "include_prompt": False}
        | {f"pooling_mode_{flag}": True for flag in flags},
        "2_Dense/config.json": {"in_features": 192, "out_features": 8, "bias": False}
        | {"activation_function": "torch.nn.modules.linear.Identity"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    torch.save(
        {"linear.weight": torch.randn(8, 192, generator=torch.manual_seed(0))}, folder / "2_Dense/pytorch_model.bin"
    )
    texts = ["The RIVER", prose(40)]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt="the cat ")
    with in_process(bundle_of(folder)) as client:
        assert_close(embeddings(client, texts, prompt="the cat "), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("modules.json", "normalize.Normalize", "layer_norm.LayerNorm", "LayerNorm"),
        ("modules.json", "sentence_transformers.base.modules.dense", "pylate.models", "pylate"),
        ("2_Dense/config.json", "Tanh", "Mish", "Mish"),
        ("2_Dense/config.json", '"bias"', '"use_residual": true, "bias"', "use_residual"),
        ("1_Pooling/config.json", '"mean"', '"median"', "median"),
    ],
)
def test_what_cannot_be_applied_is_refused(saved, tmp_path, name, old, new, cause):
    folder = shutil.copytree(saved, tmp_path / "changed", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "2_Dense/model.safetensors").touch()
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(SetupError, match=cause):
        fetch_checkpoint(ExportOptions(model=str(folder)))
