"""text-embeddings-inference's /embed, /embed_all, POST /, /info and /tokenize, through the real clients."""

import warnings

import httpx
import numpy as np
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from tests.support.checkpoints import prose
from tests.support.reference import assert_close, reference, tokenizer_of
from tests.support.serving import error_of, in_process, live

with warnings.catch_warnings(action="ignore"):
    from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference

KEY = "open sesame"
MAX_LENGTH = 64
TEXTS = ["Hello world", prose(8), ""]
LONG = prose(100)


@pytest.fixture(scope="module")
def server(tiny_bundle):
    with live(tiny_bundle, "--max-length", MAX_LENGTH, "--max-inputs", 8, "--api-key", KEY) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def ids(tiny_checkpoint):
    """Of TEXTS, and then of LONG once it is cut."""
    return tokenizer_of(tiny_checkpoint)([*TEXTS, LONG], truncation=True, max_length=MAX_LENGTH).input_ids


@pytest.fixture(scope="module")
def encodings(tiny_checkpoint, ids):
    return [reference(tiny_checkpoint, own_ids)["encoding"] for own_ids in ids]


@pytest.fixture(scope="module")
def means(encodings):
    return np.stack([encoding.mean(axis=0) for encoding in encodings])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("route", ["", "/embed"])
def test_hugging_faces_client(server, means, route):
    with InferenceClient(server.url + route, token=KEY) as client:
        assert_close(client.feature_extraction(TEXTS[0]), unit(means[:1]))
        assert_close(client.feature_extraction(TEXTS, normalize=False, encoding_format="float"), means[:3])
        assert_close(client.feature_extraction(TEXTS, dimensions=5), unit(means[:3, :5]))
        assert_close(client.feature_extraction(TEXTS, dimensions=5, normalize=False), means[:3, :5])
        assert_close(client.feature_extraction(LONG, truncate=True, truncation_direction="right"), unit(means[3:]))
        with pytest.raises(HfHubHTTPError, match='"truncate": true'):
            client.feature_extraction(LONG)


def test_llama_index(server, means):
    embedder = TextEmbeddingsInference("anything", base_url=server.url, auth_token=KEY)
    with warnings.catch_warnings(action="ignore"):  # of its own deprecated parts
        assert_close(embedder.get_text_embedding_batch([*TEXTS, LONG]), unit(means))
        assert_close(embedder.get_query_embedding(TEXTS[0]), unit(means[0]))


def test_embed_all_gives_every_token(server, encodings):
    reply = server.client.post("/embed_all", json={"inputs": [*TEXTS, LONG], "truncate": True}).json()
    for ours, theirs in zip(reply, encodings, strict=True):
        assert_close(ours, theirs)


def test_token_ids_are_used_as_given(server, ids, encodings, means):
    assert_close(server.client.post("/embed", json={"inputs": ids}).json(), unit(means))
    assert_close(server.client.post("/embed_all", json={"inputs": ids[0]}).json(), encodings[0][None])


def test_info_has_the_fields_that_tei_requires(server, tiny_checkpoint):
    info = server.client.get("/info").json()
    expected = {
        "model_id": info["model"],
        "served_model_name": info["model"],
        "model_dtype": "float32",
        "model_type": {"embedding": {"pooling": "mean"}},
        "max_input_length": MAX_LENGTH,
        "max_client_batch_size": 8,
        "auto_truncate": False,
    }
    assert {name: info[name] for name in expected} == expected
    assert min(info["max_concurrent_requests"], info["tokenization_workers"], info["max_batch_tokens"]) >= 1


def test_tokenize_gives_each_tokens_bytes(server, tiny_checkpoint):
    text = "the 世 river"
    [tokens, empty] = server.client.post("/tokenize", json={"inputs": [text, ""]}).json()
    *own, end = tokens
    assert [token["id"] for token in tokens] == tokenizer_of(tiny_checkpoint)(text).input_ids
    assert [end] == empty == [{"id": 1, "text": "</s>", "special": True, "start": None, "stop": None}]
    assert [text.encode()[token["start"] : token["stop"]].decode() for token in own] == [token["text"] for token in own]
    assert own[-1]["text"].strip() == "river"
    assert server.client.post("/tokenize", json={"inputs": text, "add_special_tokens": False}).json() == [own]


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/embed", "inputs"),
        ("/embeddings", "input"),
        ("/encode", "text"),
        ("/tokenize", "text"),
        ("/tokenize", "inputs"),
    ],
)
def test_a_header_counts_the_unknown_tokens(server, route, field):
    assert server.client.post(route, json={field: ["世 river 界", "the", "你好"]}).headers["x-unknown-tokens"] == "3"
    assert "x-unknown-tokens" not in server.client.post(route, json={field: "the river"}).headers


@pytest.mark.parametrize("route", ["/", "/embed", "/embed_all", "/rerank", "/embeddings"])
def test_the_key_is_needed(server, route):
    error_of(httpx.post(server.url + route, json={"inputs": "a"}), 401)


@pytest.mark.parametrize(
    ("fields", "param", "index", "cause"),
    [
        ({"inputs": []}, "inputs", None, "at least 1"),
        ({"inputs": ["a", [5]]}, "inputs", 1, "valid string"),
        ({"inputs": ["a"] * 9}, "inputs", None, "--max-inputs"),
        ({"inputs": ["a", LONG]}, "inputs", 1, "--max-length"),
        ({"inputs": [[5], [384]]}, "inputs", 1, "0 to 383"),
        ({"inputs": [5], "prompt_name": "query"}, "prompt_name", None, "take no prompt"),
        ({"prompt_name": "query"}, "prompt_name", None, "It has: none."),
        ({"dimensions": 33}, "dimensions", None, "have 32"),
        ({"truncation_direction": "Left"}, "truncation_direction", None, "truncated on the right"),
        ({"encoding_format": "base64"}, "encoding_format", None, "'float'"),
    ],
)
def test_a_bad_request_is_explained(server, fields, param, index, cause):
    error = error_of(server.client.post("/embed", json={"inputs": "a"} | fields), 422)
    assert (error["param"], error["index"]) == (param, index)
    assert cause in error["message"]
    assert "the prefix itself" not in error["message"]  # a remedy for /encode, whose field this route lacks


def test_only_a_named_prompt_is_applied(bundle_of, tiny_checkpoint, tmp_path, means):
    prompts = {"default": "the river ", "greeting": "Hello "}
    modules = [Transformer(str(tiny_checkpoint)), Pooling(32)]
    SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="default").save(
        str(tmp_path / "prompted")
    )
    with in_process(bundle_of(tmp_path / "prompted")) as client:
        assert client.get("/info").json()["default_prompt"] == "the river "
        assert_close(client.post("/embed", json={"inputs": "Hello world"}).json(), unit(means[:1]))
        assert_close(client.post("/embed", json={"inputs": "world", "prompt_name": "greeting"}).json(), unit(means[:1]))
        tokens = client.post("/tokenize", json={"inputs": "world", "prompt_name": "greeting"}).json()
        assert tokens == client.post("/tokenize", json={"inputs": "Hello world"}).json()
