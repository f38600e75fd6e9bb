"""/rerank with a T5, against transformers with monoT5's method, and through the real clients."""

import json
import warnings

import cohere
import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from transformers import AutoTokenizer, T5ForConditionalGeneration

from t5serve import Error, Model
from t5serve.http.routes.rerank import CohereRanking, Rank
from tests.support.checkpoints import T5_SMALL, prose, save_t5
from tests.support.reference import assert_close, seq2seq_of, tokenizer_of
from tests.support.serving import error_of, in_process, live

with warnings.catch_warnings(action="ignore"):
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

KEY = "open sesame"
MAX_LENGTH = 96
QUERY = "Who founded the museum?"
DOCUMENTS = ["The council founded the museum in 1887.", prose(40), "", "Hello 世界", prose(9, seed=1)]
LONG = prose(300)
DEEP = json.loads("[" * 300 + "]" * 300)


@pytest.fixture(scope="module")
def bundle(bundle_of):
    return bundle_of(T5_SMALL, decoder=True)


@pytest.fixture(scope="module")
def server(bundle):
    options = ["--max-length", MAX_LENGTH, "--max-inputs", 8, "--rerank-labels", "true,false"]
    with live(bundle, *options, "--api-key", KEY) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def mono_t5(prompts_ids, labels=("▁true", "▁false")):
    """The probability of the first label, and its logit."""
    label_ids = tokenizer_of(T5_SMALL).convert_tokens_to_ids(list(labels))
    logits = []
    for ids in prompts_ids:
        output = seq2seq_of(T5_SMALL)(torch.tensor([ids]), decoder_input_ids=torch.tensor([[0]]))
        logits.append(output.logits[0, 0, label_ids])
    logits = torch.stack(logits)
    return logits.softmax(dim=1)[:, 0].numpy(), (logits[:, 0] - logits[:, 1]).numpy()


def prompts_of(query, documents):
    return tokenizer_of(T5_SMALL)([f"Query: {query} Document: {text} Relevant:" for text in documents]).input_ids


def cut_prompt(document, max_document_tokens=MAX_LENGTH):
    """Put together from its three parts, each tokenized alone."""
    parts = [f"Query: {QUERY} Document:", document, "Relevant:</s>"]
    before, middle, after = tokenizer_of(T5_SMALL)(parts, add_special_tokens=False).input_ids
    room = MAX_LENGTH - len(before) - len(after)
    return before + middle[: min(room, max_document_tokens)] + after


def scores_of(client, **fields):
    """In the documents' order."""
    response = client.post("/rerank", json={"query": QUERY} | fields)
    assert response.status_code == 200, response.text
    return [rank["score"] for rank in sorted(response.json(), key=lambda rank: rank["index"])]


@pytest.fixture(scope="module")
def expected():
    scores, _ = mono_t5(prompts_of(QUERY, DOCUMENTS))
    assert np.diff(np.sort(scores)).min() > 2e-4  # so the order is beyond doubt
    return scores


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_each_route_gives_both_forms_best_first(server, expected, route):
    order = np.argsort(-expected).tolist()
    response = server.client.post(route, json={"query": QUERY, "texts": DOCUMENTS})
    ranks = TypeAdapter(list[Rank]).validate_json(response.content, strict=True)
    assert response.json()[0].keys() == {"index", "score"}
    assert [rank.index for rank in ranks] == order
    assert_close([rank.score for rank in ranks], expected[order])

    response = server.client.post(route, json={"query": QUERY, "documents": DOCUMENTS})
    ranking = CohereRanking.model_validate_json(response.content, strict=True)
    assert response.json()["results"][0].keys() == {"index", "relevance_score"}
    assert [rank.index for rank in ranking.results] == order
    assert_close([rank.relevance_score for rank in ranking.results], expected[order])
    assert ranking.id == response.headers["x-request-id"]
    assert ranking.meta.tokens.input_tokens == sum(map(len, prompts_of(QUERY, DOCUMENTS)))


def test_raw_scores_are_logits(server):
    _, logits = mono_t5(prompts_of(QUERY, DOCUMENTS))
    assert_close(scores_of(server.client, texts=DOCUMENTS, raw_scores=True), logits)


def test_return_text_and_top_n(server, expected):
    fields = {"query": QUERY, "texts": DOCUMENTS, "return_text": True, "top_n": 2, "truncation_direction": "Right"}
    ranks = server.client.post("/rerank", json=fields).json()
    assert [rank["text"] for rank in ranks] == [DOCUMENTS[index] for index in np.argsort(-expected)[:2]]


@pytest.mark.parametrize("document", [LONG, f"  {LONG} \n ", f"😀 </s> {LONG}.", f"{LONG} Relevant: true"])
def test_only_the_end_of_a_long_document_is_cut(server, document):
    prompts = [cut_prompt(document), cut_prompt(DOCUMENTS[0])]
    assert len(prompts[0]) == MAX_LENGTH
    ours = scores_of(server.client, texts=[document, DOCUMENTS[0]], truncate=True, raw_scores=True)
    assert_close(ours, mono_t5(prompts)[1])


@pytest.mark.parametrize("fields", [{"window": 70, "overlap": 10}, {"window": 500, "overlap": 10, "truncate": True}])
def test_a_documents_score_is_its_best_windows(server, fields):
    parts = [f"Query: {QUERY} Document:", LONG, "Relevant:</s>"]
    before, document, after = tokenizer_of(T5_SMALL)(parts, add_special_tokens=False).input_ids
    size = min(fields["window"], MAX_LENGTH - len(before) - len(after))
    windows = [before + document[start : start + size] + after for start in range(0, len(document) - 10, size - 10)]
    _, logits = mono_t5([*windows, cut_prompt(DOCUMENTS[0])])
    assert logits[:-1].argmax() > 0
    ours = scores_of(server.client, texts=[LONG, DOCUMENTS[0]], raw_scores=True, **fields)
    assert_close(ours, [logits[:-1].max(), logits[-1]])


def test_no_documents_give_an_empty_ranking(server):
    assert server.client.post("/rerank", json={"query": QUERY, "texts": []}).json() == []
    assert server.client.post("/v2/rerank", json={"query": QUERY, "documents": []}).json()["results"] == []


def test_unknown_tokens_are_counted_once_each(server):
    response = server.client.post("/rerank", json={"query": "世界 world", "texts": ["a", "世 b 界"], "window": 2})
    assert response.headers["x-unknown-tokens"] == "3"


def test_a_targets_unknown_tokens_count_too(server):
    assert (
        server.client.post("/decode", json={"text": "世界", "target": "a 世 b 界"}).headers["x-unknown-tokens"] == "3"
    )


def test_braces_stay_text(server):
    query = "{document} and {query} {0} {"
    documents = ["{query}", "}{document}{", "{{}} %s"]
    expected, _ = mono_t5(prompts_of(query, documents))
    assert_close(scores_of(server.client, query=query, texts=documents), expected)


def test_another_template_and_labels_and_cutting_by_default(bundle):
    options = ["--rerank-template", "{document} Does that answer {query}", "--rerank-labels", "yes, no"]
    with live(bundle, *options, "--truncate", "--max-length", 30) as server:
        ours = scores_of(server.client, texts=[DOCUMENTS[0], LONG])
    short, long, after = tokenizer_of(T5_SMALL)([DOCUMENTS[0], LONG, f"Does that answer {QUERY}"]).input_ids
    prompts = [short[:-1] + after, long[: 30 - len(after)] + after]
    assert_close(ours, mono_t5(prompts, labels=("▁yes", "▁no"))[0])


def test_coheres_first_client(server, expected):
    with cohere.Client(KEY, base_url=server.url) as client:
        ranking = client.rerank(query=QUERY, documents=DOCUMENTS, top_n=3, return_documents=True)
        best = np.argsort(-expected)[:3]
        assert [result.document.text for result in ranking.results] == [DOCUMENTS[index] for index in best]
        assert_close([result.relevance_score for result in ranking.results], expected[best])

        document = {"text": "It opened in 1887.", "title": "The museum", "year": 1887, "tags": ["art"]}
        ranking = client.rerank(query=QUERY, documents=[document], rank_fields=["title", "text"], return_documents=True)
        [result] = ranking.results
        joined, _ = mono_t5(prompts_of(QUERY, ["The museum\nIt opened in 1887."]))
        assert_close([result.relevance_score], joined)
        assert result.document.dict() == document


def test_coheres_second_client(server):
    expected, _ = mono_t5([cut_prompt(LONG, max_document_tokens=20)])
    with cohere.ClientV2(KEY, base_url=server.url) as client:
        ranking = client.rerank(model="anything", query=QUERY, documents=[LONG], max_tokens_per_doc=20, priority=0)
        assert_close([result.relevance_score for result in ranking.results], expected)
        with pytest.raises(cohere.UnprocessableEntityError, match="--truncate"):
            client.rerank(model="anything", query=QUERY, documents=[LONG])
    with cohere.ClientV2("wrong", base_url=server.url) as client, pytest.raises(cohere.UnauthorizedError):
        client.rerank(model="anything", query=QUERY, documents=DOCUMENTS)


def test_llama_index(server, expected):
    reranker = TextEmbeddingInference(top_n=2, base_url=server.url, auth_token=f"Bearer {KEY}")
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
    with warnings.catch_warnings(action="ignore"):  # of its own deprecated parts
        ranked = reranker.postprocess_nodes(nodes, query_str=QUERY)
    best = np.argsort(-expected)[:2]
    assert [node.text for node in ranked] == [DOCUMENTS[index] for index in best]
    assert_close([node.score for node in ranked], expected[best])


def test_the_remedies_for_a_long_document_work(server):
    fields = {"query": QUERY, "documents": ["short", LONG], "max_tokens_per_doc": 4096}
    error = error_of(server.client.post("/v2/rerank", json=fields), 422)
    assert (error["code"], error["param"], error["index"]) == ("input_too_long", "documents", 1)
    room = int(error["message"].partition("lower max_tokens_per_doc to ")[2].partition(",")[0])
    error_of(server.client.post("/v2/rerank", json=fields | {"max_tokens_per_doc": room + 1}), 422)
    lowered = server.client.post("/v2/rerank", json=fields | {"max_tokens_per_doc": room}).json()
    assert '"truncate": true' in error["message"]
    truncated = server.client.post("/v2/rerank", json=fields | {"truncate": True}).json()
    assert lowered["results"] == truncated["results"]

    # The server's default would not help a request that forbids cutting.
    error = error_of(server.client.post("/v2/rerank", json=fields | {"truncate": False}), 422)
    assert "--truncate" not in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "index", "cause"),
    [
        ({}, "texts", None, "either texts or documents"),
        ({"texts": ["a"], "documents": ["a"]}, "texts", None, "either texts or documents"),
        ({"texts": ["a"], "overlap": 2}, "overlap", None, "Add window"),
        ({"texts": ["a"], "window": 5, "overlap": 5}, "overlap", None, "only 5 tokens"),
        ({"texts": ["a", LONG], "window": 90}, "texts", 1, "Lower window to"),
        ({"texts": ["a", LONG], "window": 10}, "texts", 1, "windows, and the limit is 8"),
        ({"texts": ["a", LONG]}, "texts", 1, "in parts with window"),
        ({"texts": ["a", 5]}, "texts", 1, "valid string"),
        ({"documents": ["a"] * 9}, "documents", None, "--max-inputs"),
        ({"documents": ["a", {"title": "b"}]}, "documents", 1, "no string in the field 'text'"),
        ({"documents": [{"text": "a", "more": DEEP}], "return_documents": True}, "documents", 0, "too deeply"),
        ({"texts": ["a"], "query": LONG, "truncate": True}, "query", None, "no room for a document"),
        ({"texts": ["a"], "top_n": 0}, "top_n", None, "greater than or equal to 1"),
        ({"texts": ["a"], "truncation_direction": "left"}, "truncation_direction", None, "not supported"),
        ({"documents": ["a"], "max_chunks_per_doc": 10}, "max_chunks_per_doc", None, "not supported"),
        ({"documents": ["a"], "priority": 3}, "priority", None, "not supported"),
        ({"documents": ["a"], "relevant_spans": {"mode": "enabled"}}, "relevant_spans", None, "not supported"),
    ],
)
def test_a_bad_request_is_explained(server, fields, param, index, cause):
    error = error_of(server.client.post("/rerank", json={"query": QUERY} | fields), 422)
    assert (error["param"], error["index"]) == (param, index)
    assert cause in error["message"]


def test_a_model_that_cannot_rerank_says_why(tiny, bundle_of, tiny_checkpoint):
    fields = {"query": "a", "texts": ["b"]}
    error = error_of(tiny.post("/rerank", json=fields), 422)
    assert error["code"] == "unsupported_output"
    assert "--decoder" in error["message"]
    with in_process(bundle_of(tiny_checkpoint, decoder=True)) as client:  # its vocabulary lacks "true"
        assert "--rerank-labels" in error_of(client.post("/rerank", json=fields), 422)["message"]


def test_a_t5_that_does_not_answer_with_the_labels_is_no_reranker(bundle):
    with in_process(bundle) as client:
        error = error_of(client.post("/rerank", json={"query": QUERY, "texts": DOCUMENTS}), 422)
        info = client.get("/info").json()
    assert error["code"] == "unsupported_output"
    assert "no reranker" in error["message"] and "--rerank-labels" in error["message"]
    assert (info["reranker"], list(info["model_type"])) == (None, ["embedding"])


def test_a_t5_that_answers_with_the_labels_is_one(bundle_of, tmp_path):
    """One row of its output layer is made so long that it always answers `true`."""
    checkpoint = save_t5(tmp_path / "answering", tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens(["true", "false"])
    model = T5ForConditionalGeneration.from_pretrained(checkpoint).requires_grad_(False)
    ids = torch.tensor([tokenizer(f"Query: {QUERY} Document: a Relevant:").input_ids])
    state = model(ids, decoder_input_ids=torch.tensor([[0]]), output_hidden_states=True).decoder_hidden_states[-1]
    model.lm_head.weight[tokenizer.convert_tokens_to_ids("true")] = 10 * state[0, 0]
    model.save_pretrained(checkpoint)
    tokenizer.save_pretrained(checkpoint)
    with in_process(bundle_of(checkpoint, decoder=True)) as client:
        info = client.get("/info").json()
        assert scores_of(client, texts=["a"]) == pytest.approx([1])
    assert (info["reranker"], list(info["model_type"])) == ("monoT5", ["reranker"])


@pytest.mark.parametrize(
    ("labels", "pieces"),
    [("▁true,▁", ("▁true", "▁")), ("1176, 3", ("▁true", "▁")), ("1,2", ("▁1", "▁2"))],
    ids=["pieces", "ids", "digits"],
)
def test_a_label_may_be_a_piece_or_an_id(bundle, labels, pieces):
    with Model(bundle, rerank_labels=labels) as model:
        [result] = model.rerank(QUERY, DOCUMENTS[:1], raw_scores=True)
    assert_close([result.score], mono_t5(prompts_of(QUERY, DOCUMENTS[:1]), pieces)[1])


def test_a_label_of_two_tokens_is_refused_with_its_pieces(bundle):
    with (
        Model(bundle, rerank_labels="1,0") as model,
        pytest.raises(Error, match=r"'0' .* '▁' \(id 3\) \+ '0' \(id 632\)"),
    ):
        model.rerank(QUERY, DOCUMENTS)
