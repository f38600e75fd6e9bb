import pytest
from hypothesis import given, settings

from tests.support.checkpoints import FLAN_BASE, FLAN_SMALL, T5_SMALL, prose
from tests.support.reference import tokenizer_of
from tests.support.serving import encode, error_of, in_process
from tests.support.texts import TEXTS


def tokenize(client, text):
    return client.post("/tokenize", json={"text": text}).json()["results"][0]


@pytest.mark.parametrize("model", [T5_SMALL, FLAN_SMALL, pytest.param(FLAN_BASE, marks=pytest.mark.slow)])
def test_ids_equal_transformers_on_any_text(bundle_of, model):
    theirs = tokenizer_of(model)

    @settings(max_examples=500, derandomize=True, deadline=None)
    @given(TEXTS)
    def check(text):
        result = tokenize(client, text)
        assert result["input_ids"] == theirs(text).input_ids
        assert result["tokens"] == theirs.convert_ids_to_tokens(result["input_ids"])
        assert result["offsets"][-1] == [0, 0]
        assert all(0 <= start <= end <= len(text) and end > 0 for start, end in result["offsets"][:-1])

    with in_process(bundle_of(model)) as client:
        check()


@pytest.mark.parametrize("before", ["", "  ", "\x01\x02", "\ufeff", "😀 ", "ﬁ\r\n", "</s> "])
def test_offsets_count_code_points_of_the_text_as_sent(t5_small, before):
    text = f"{before}Hello   world"
    start, end = tokenize(t5_small.client, text)["offsets"][-2]
    assert text[start:end].strip() == "world"


def test_unknown_tokens_are_counted(t5_small):
    assert tokenize(t5_small.client, "Hello 你好 world 世界")["unknown_tokens"] == 2


def test_tokenize_has_no_limit_in_tokens(tiny):
    assert len(tokenize(tiny, prose(3000))["input_ids"]) > 3000


@pytest.mark.parametrize("max_length", [1, 2, 9])
def test_a_text_is_cut_as_transformers_cuts_it(tiny, tiny_checkpoint, max_length):
    text = "the </s> " + prose(20)
    long, short = encode(tiny, text=[text, ""], truncate=True, max_length=max_length)
    assert long["input_ids"] == tokenizer_of(tiny_checkpoint)(text, truncation=True, max_length=max_length).input_ids
    assert (long["truncated"], short["truncated"]) == (True, False)
    assert len(long["offsets"]) == len(long["encoding"]) == max_length


def test_the_server_can_make_cutting_the_default(tiny_bundle):
    with in_process(tiny_bundle, truncate=True, max_length=8) as client:
        assert len(encode(client, text=prose(20))[0]["tokens"]) == 8
        error_of(client.post("/encode", json={"text": prose(20), "truncate": False}), 422)
