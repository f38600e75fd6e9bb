"""/decode with ids in place of texts, and the scores of its candidates."""

import pytest

from tests.support.checkpoints import T5_SMALL
from tests.support.reference import assert_close, decoder_reference
from tests.support.serving import encode, error_of, in_process


@pytest.mark.parametrize("name", ["t5", "umt5", "marian"])
def test_decode_takes_ids_and_scores_candidates(family, name):
    tiny = family(name)
    sources, targets = [[5, 9, 4], [7]], [[8] * 130, [6, 3]]
    candidates = [11, 4, 11]
    scored = encode(tiny.client, "/decode", input_ids=sources, target_ids=targets, candidates=candidates)
    predicted = encode(tiny.client, "/decode", input_ids=sources, max_new_tokens=3, candidates=candidates)
    assert [result["target_ids"] for result in scored] == targets
    for result, source in zip(scored + predicted, sources * 2, strict=True):
        expected = decoder_reference(tiny.model, source, result["target_ids"])
        assert result["input_ids"] == source and "offsets" not in result
        assert_close(result["logprobs"], expected["logprobs"])
        assert_close(result["candidate_logprobs"], expected["all_logprobs"][:, candidates])


def test_a_candidate_is_an_id_a_text_or_a_piece(family):
    client = family("t5").client
    [word] = encode(client, "/decode", text="a", target="the")
    assert word["target_tokens"] == ["▁the", "</s>"]
    by_name = ["the", "▁the", "</s>"]
    by_id = [word["target_ids"][0]] * 2 + [1]
    [result] = encode(client, "/decode", text="a", target="the", candidates=by_name + by_id)
    assert_close(result["candidate_logprobs"][:, :3], result["candidate_logprobs"][:, 3:], 0)
    assert_close(result["candidate_logprobs"][[0, 1], [0, 2]], word["logprobs"], 1e-6)


def test_a_text_of_two_tokens_is_not_taken_for_the_piece_that_is_spelt_like_it(bundle_of):
    fields = {"text": "translate English to German: 0", "max_new_tokens": 4}
    with in_process(bundle_of(T5_SMALL, decoder=True)) as client:
        error = error_of(client.post("/decode", json=fields | {"candidates": ["0", "1"]}), 422)
        [result] = encode(client, "/decode", **fields, candidates=["▁", "1"])

    assert "candidates[0] is '0'" in error["message"] and "'▁' (id 3) + '0' (id 632)" in error["message"]
    assert result["target_ids"][:2] == [3, 632]
    assert result["candidate_logprobs"][0].argmax() == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"candidates": [1, 384]}, "candidates[1] is 384, outside this model's 0 to 383"),
        ({"candidates": ["the the"]}, "candidates[0] is 'the the', which is not one token"),
        ({"candidates": ["猫"]}, "not one token"),
        ({"candidates": [" "]}, "not one token"),
        ({"candidates": [1] * 1025}, "at most 1024"),
        ({"target_ids": [[1], [384]]}, "Input 1 has the id 384"),
        ({"target_ids": [1]}, "2 texts and 1 targets"),
        ({"target_ids": [[1], [1]], "target": ["a", "b"]}, "not both"),
    ],
)
def test_bad_ids_and_candidates_are_explained(family, fields, cause):
    error = error_of(family("t5").client.post("/decode", json={"text": ["a", "b"], **fields}), 422)
    assert error["param"] == next(iter(fields))
    assert cause in error["message"]
