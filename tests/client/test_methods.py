"""One set of tests for `Model` and `Client`, of which either must be able to replace the other."""

import itertools
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas
import pytest
import torch

from t5serve import BiasResult, Client, DecodeResult, EncodeResult, Error, Model, RerankResult
from tests.support.checkpoints import prose
from tests.support.reference import assert_close, reference, seq2seq_of, tokenizer_of
from tests.support.serving import live

# So small that most calls here take several requests.
SERVER_LIMITS = ["--max-inputs", 7, "--max-body-bytes", 600, "--max-response-bytes", 40000]
LABELS = "cat,river"  # each is one token of the tiny model


@pytest.fixture(scope="module")
def both(bundle_of, tiny_checkpoint):
    bundle = bundle_of(tiny_checkpoint, decoder=True)
    with (
        live(bundle, "--max-length", 80, "--rerank-labels", LABELS, *SERVER_LIMITS) as server,
        Client(server.url) as client,
        Model(bundle, max_length=80, rerank_labels=LABELS) as model,
    ):
        yield {"Model": model, "Client": client}


@pytest.fixture(params=["Model", "Client"])
def model(request, both):
    return both[request.param]


def test_results_equal_transformers_and_keep_their_order(model, tiny_checkpoint, capsys):
    texts = [prose(seed % 20, seed) for seed in range(60)]
    results = model.encode(iter(texts), progress=True)
    for text, result in zip(texts, results, strict=True):
        assert result.input_ids == tokenizer_of(tiny_checkpoint)(text).input_ids
        assert_close(result.encoding, reference(tiny_checkpoint, result.input_ids)["encoding"])
    assert results[0].embedding is None
    assert results[0].encoding.flags.writeable
    assert "encode: 60it" in capsys.readouterr().err
    assert model.encode([]) == model.encode(input_ids=[]) == []


def test_long_documents_are_read_in_windows(model, tiny_checkpoint):
    """The server takes only 7 windows at once, so its client must split the call."""
    texts = [prose(50, seed) for seed in range(4)]
    for text, result in zip(texts, model.encode(texts, window=30, overlap=2), strict=True):
        windows = tokenizer_of(tiny_checkpoint)(
            text, max_length=30, stride=2, truncation=True, return_overflowing_tokens=True
        )
        means = [reference(tiny_checkpoint, ids)["encoding"].mean(axis=0) for ids in windows.input_ids]
        assert_close(result.window_embeddings, means)
        assert result.window_offsets[-1][1] == len(text)

    parts = [" ".join([word] * 10) for word in ("the", "of", "and")]
    [whole] = model.rerank("cat", [" ".join(parts)], window=10, raw_scores=True)
    assert whole.score == pytest.approx(model.rerank("cat", parts, raw_scores=True)[0].score, abs=1e-5)


@pytest.mark.parametrize("method", ["encode", "decode", "rerank"])
def test_a_call_that_the_model_cannot_read_warns_once(model, method):
    call = partial(model.rerank, "cat") if method == "rerank" else getattr(model, method)
    with pytest.warns(UserWarning, match="are <unk>") as caught:
        call(["世 界 你 好 世 界 你 好 世 界 你 好 世 界 你 好"] * 20)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        call(["the river " * 20 + "世"])


def test_a_prompt_a_query_or_a_prediction_does_not_hide_an_unreadable_text(model):
    """Each text is one run of unknown characters, and so has one <unk>."""
    texts = ["世界你好", "你好世界", "界世好你", "好你界世", "世你界好", "你世好界"]
    with pytest.warns(UserWarning, match="^50% of"):
        model.encode(texts, prompt="the river " * 10, pooling="mean")
    with pytest.warns(UserWarning, match="^33% of"):
        model.decode(texts, max_new_tokens=20)
    with pytest.warns(UserWarning, match="are <unk>"):
        model.rerank("the cat", texts)


def test_both_give_the_same_fields_with_the_same_types(both):
    internals = {"output_attentions": True, "output_position_bias": True, "dtype": "bfloat16"}
    calls = [
        (EncodeResult, lambda model: model.encode("the cat", pad_to=8, padding="masked", output_qkv=True)[0]),
        (EncodeResult, lambda model: model.encode("the cat", pooling="mean", keep_encoding=True, **internals)[0]),
        (EncodeResult, lambda model: model.encode(input_ids=[5, 1], output_head_stats=True, dtype="float16")[0]),
        (DecodeResult, lambda model: model.decode("the cat", max_new_tokens=2, top_logprobs=3, **internals)[0]),
        (BiasResult, lambda model: model.bias(3, 4)),
    ]
    for kind, call in calls:
        ours, theirs = call(both["Model"]), call(both["Client"])
        assert type(ours) is type(theirs) is kind
        for name, value in vars(theirs).items():
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(getattr(ours, name), value, strict=True)
            else:
                assert repr(getattr(ours, name)) == repr(value)  # which tells a numpy integer from Python's
    ours, theirs = both["Model"].info(), both["Client"].info()
    of_limits = {"limits": None, "fingerprint": None}
    assert (ours | of_limits).items() < (theirs | of_limits).items()  # the server adds TEI's names
    assert ours["limits"]["max_length"] == 80


def test_options_with_an_entry_for_each_text_are_split_with_the_texts(model):
    texts = [prose(3, seed) for seed in range(20)]
    results = model.encode(np.array(texts), spans=[[(0, 1)] * count for count in range(20)])
    assert [len(result.span_embeddings) for result in results] == list(range(20))
    assert [result.text for result in model.decode(texts[:9], target=texts[9:18])] == texts[9:18]
    assert len(model.decode("the cat", max_new_tokens=3)[0].logprobs) == 3
    assert model.encode("the cat", spans=[(0, 3), (4, 7)])[0].span_embeddings.shape == (2, 32)
    with pytest.raises(ValueError, match="20 of text and 1 of spans"):
        model.encode(texts, spans=[[(0, 1)]])


def test_each_text_may_have_its_own_head_mask(model, tiny_checkpoint):
    masks = np.random.default_rng(0).integers(0, 2, (20, 2, 3))
    for mask, result in zip(masks, model.encode(["the cat"] * 20, head_mask=masks), strict=True):
        assert_close(result.encoding, reference(tiny_checkpoint, result.input_ids, mask.tolist())["encoding"])


@pytest.mark.parametrize("name", ["head_mask", "decoder_head_mask", "cross_attn_head_mask"])
def test_each_decoded_text_may_have_its_own_masks(model, name):
    masks = np.random.default_rng(0).uniform(size=(9, 2, 3)).round(1)
    together = [result.logprobs for result in model.decode(["the cat"] * 9, target=["a river"] * 9, **{name: masks})]
    alone = [model.decode("the cat", target="a river", **{name: mask})[0].logprobs for mask in masks]
    assert_close(together, alone, 1e-5)
    assert np.abs(np.diff(together, axis=0)).max(axis=1).min() > 1e-3


@pytest.mark.parametrize("zero", [0, np.zeros((2, 3))])
def test_without_its_bias_the_model_is_blind_to_order(model, zero):
    ids = [[5, 6, 7, 8], [8, 7, 6, 5]]
    forward, backward = model.encode(input_ids=ids, bias_scale=zero)
    assert_close(forward.encoding, backward.encoding[::-1], 1e-5)
    assert np.abs(model.encode(input_ids=ids)[0].encoding - forward.encoding).max() > 0.01


def test_query_positions_and_head_statistics(model, tiny_checkpoint):
    [result] = model.encode("the cat sat", output_attentions=True, query_positions=(-1, 0), output_head_stats=True)
    weights = reference(tiny_checkpoint, result.input_ids)["attentions"]
    assert_close(result.attentions, weights[:, :, [-1, 0]])
    assert_close(result.head_entropy, -(weights * np.log(weights)).sum(axis=-1).mean(axis=-1))


def mono_t5_logit(checkpoint, query, text):
    tokenizer = tokenizer_of(checkpoint)
    ids = tokenizer(f"Query: {query} Document: {text} Relevant:", return_tensors="pt").input_ids
    logits = seq2seq_of(checkpoint)(ids, decoder_input_ids=torch.tensor([[0]])).logits[0, 0]
    [yes], [no] = tokenizer(LABELS.split(","), add_special_tokens=False).input_ids
    return float(logits[yes] - logits[no])


def test_rerank_gives_the_callers_indices_best_first(model, tiny_checkpoint):
    texts = [prose(1 + seed % 4, seed) for seed in range(20)]
    logits = np.array([mono_t5_logit(tiny_checkpoint, "the cat", text) for text in texts])
    for raw_scores, expected in [(True, logits), (False, 1 / (1 + np.exp(-logits)))]:
        ranking = model.rerank("the cat", iter(texts), raw_scores=raw_scores)
        indices, scores = [result.index for result in ranking], [result.score for result in ranking]
        assert {type(result) for result in ranking} == {RerankResult}
        assert sorted(indices) == list(range(20))
        assert scores == sorted(scores, reverse=True)
        assert_close(scores, expected[indices])
    assert model.rerank("the cat", []) == []


def test_rerank_refuses_a_long_text_or_cuts_it(model):
    texts = ["a"] * 11 + ["a " * 100]
    with pytest.raises(Error, match=r"^Input 11 has \d+ tokens") as caught:
        model.rerank("the cat", texts)
    assert (caught.value.code, caught.value.param, caught.value.index) == ("input_too_long", "texts", 11)
    assert len(model.rerank("the cat", texts, truncate=True)) == 12


def test_arguments_may_be_arrays_tensors_ranges_and_columns(model):
    [result] = model.encode(input_ids=np.array([5, 6]), head_mask=torch.ones(2, 3), layers=range(2), output_qkv=True)
    assert result.input_ids == [5, 6]
    assert [result.input_ids for result in model.encode(input_ids=torch.tensor([[5, 6], [7, 8]]))] == [[5, 6], [7, 8]]
    column = pandas.Series(["the", "cat"], index=[9, 0])
    assert [result.tokens for result in model.encode(column)] == [model.encode(text)[0].tokens for text in column]
    assert model.encode("the cat sat", max_length=np.int64(2), truncate=np.True_)[0].truncated


def test_a_mask_may_be_boolean(model):
    ids = torch.tensor([[5, 6, 1], [5, 1, 0]])
    masks = {"attention_mask": ids != 0, "head_mask": torch.eye(2, 3, dtype=torch.bool)}
    results = model.encode(input_ids=ids, **masks)
    expected = model.encode(input_ids=ids, **{name: mask.int() for name, mask in masks.items()})
    assert_close([result.encoding for result in results], [result.encoding for result in expected], 0)


def test_decode_takes_a_tokenizers_padded_batch(model, tiny_checkpoint):
    texts = [prose(1 + seed % 4, seed) for seed in range(9)]
    batch = tokenizer_of(tiny_checkpoint)(texts, padding=True, return_tensors="pt")
    for targets, sources in [(["the cat"] * 9, slice(None)), (["the cat", "a river"], slice(1))]:
        padded = model.decode(**{name: rows[sources] for name, rows in batch.items()}, target=targets)
        for result, expected in zip(padded, model.decode(texts[sources], target=targets), strict=True):
            assert_close(result.logprobs, expected.logprobs, 1e-5)


def test_a_keyword_of_another_place_is_explained(model):
    with pytest.raises(TypeError, match="first argument"):
        model.encode("the cat", text="a river")
    with pytest.raises(Error, match="pooling goes with encode, not with decode"):
        model.decode("the cat", pooling="mean")


def test_bfloat16_is_widened(model):
    [exact], [rounded] = model.encode("Hello"), model.encode("Hello", dtype="bfloat16")
    assert rounded.encoding.dtype == np.float32
    assert 0 < np.abs(rounded.encoding / exact.encoding - 1).max() <= 2**-8


def test_bias(model, tiny):
    bias = model.bias(5, 9, heads=[2, 0], stack="decoder")
    expected = tiny.get("/bias?query_length=5&key_length=9&heads=2&heads=0&stack=decoder").json()
    assert (bias.buckets.tolist(), bias.ranges) == (expected["buckets"], expected["ranges"])
    assert_close(bias.position_bias, np.float32(expected["position_bias"]), 0)
    with pytest.raises(Error) as caught:
        model.bias(0)
    assert (caught.value.code, caught.value.param) == ("invalid_value", "query_length")


def test_iter_encode_takes_an_endless_input(model):
    texts = (prose(2, seed) for seed in itertools.count())
    first = list(itertools.islice(model.iter_encode(texts, pooling="mean"), 30))
    expected = model.encode([prose(2, seed) for seed in range(30)], pooling="mean")
    assert_close([result.embedding for result in first], [result.embedding for result in expected], 1e-5)


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ("a " * 200, "input_too_long", r"^Input 30 has \d+ tokens"),
        ("rain \ud83d", "invalid_value", "^Input 30 holds half of a surrogate pair"),
        (float("nan"), "invalid_value", "^Input 30 is nan, not a string"),
    ],
)
def test_a_refused_text_raises_at_its_turn_with_the_callers_index(model, text, code, message):
    results = model.iter_encode(["a"] * 30 + [text] + ["a"] * 30, pooling="mean")
    assert len(list(itertools.islice(results, 30))) == 30
    with pytest.raises(Error, match=message) as caught:
        next(results)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.code, error.param, error.index) == (code, "text", 30)


def test_with_return_errors_a_refused_text_yields_its_error_and_the_rest_go_on(model):
    texts = ["a", "a " * 200, "the", None, "cat"]
    outcomes = list(model.iter_encode(texts, return_errors=True))
    assert [(error.code, error.index) for error in outcomes[1::2]] == [("input_too_long", 1), ("invalid_value", 3)]
    assert [result.tokens for result in outcomes[::2]] == [result.tokens for result in model.tokenize(texts[::2])]
    with pytest.raises(Error, match="pooling"):
        list(model.iter_encode(texts, return_errors=True, pooling="median"))


def test_a_refused_target_or_span_has_the_callers_index(model):
    with pytest.raises(Error, match=r"^Input 11") as caught:
        model.decode(["a"] * 12, target=["a"] * 11 + ["a " * 100])
    assert (caught.value.param, caught.value.index) == ("target", 11)
    with pytest.raises(Error, match=r"^Input 11") as caught:
        model.encode(["a"] * 12, spans=[[(0, 1)]] * 11 + [[(0, 9)]])
    assert (caught.value.param, caught.value.index) == ("spans", 11)


@pytest.mark.parametrize(
    "options", [{"poling": "mean"}, {"pooling": "median"}, {"normalize": True}, {"prompt": "\ud83d"}, {"heads": {1}}]
)
def test_a_bad_option_is_named_and_blames_no_input(model, options):
    with pytest.raises(Error) as caught:
        model.encode(["a", "b"], **options)
    assert (caught.value.code, [caught.value.param], caught.value.index) == ("invalid_value", list(options), None)


NAN = float("nan")


@pytest.mark.parametrize(
    ("call", "param", "message"),
    [
        (lambda model: model.encode("a", bias_scale=NAN), "bias_scale", "^bias_scale holds nan"),
        (lambda model: model.encode("a", max_length=float("inf")), "max_length", "^max_length holds inf"),
        (lambda model: model.encode("a", truncate=np.float32(NAN)), "truncate", "^truncate holds nan"),
        (lambda model: model.encode("a", head_mask=torch.full((2, 3), NAN)), "head_mask", "^head_mask holds nan"),
        (lambda model: model.encode(input_ids=[[5], [NAN]]), "input_ids", "^Input 1 holds nan"),
        (lambda model: model.encode(input_ids=[[5], [5.5]]), "input_ids", "^Input 1 of input_ids, item 0, is 5.5"),
        (lambda model: model.encode(pandas.DataFrame({"text": ["a"]})), "text", "DataFrame.*one column"),
        (lambda model: model.encode({"id": "a"}), "text", "dict.*its values"),
        (lambda model: model.decode(["a"], target={"id": "b"}), "target", "dict.*its values"),
        (lambda model: model.encode(5), "text", "holds no inputs"),
        (lambda model: model.encode("a " * 200), "text", "Add truncate=True, read it in parts with window"),
        (lambda model: model.encode("a", normalize=True), "normalize", "Add pooling='model'"),
        (lambda model: model.encode("a", prompt="a " * 100), "prompt", "^The prompt leaves no room"),
        (lambda model: model.rerank("a " * 100, ["a", "b"]), "query", "^The query leaves no room"),
        (lambda model: model.bias(NAN), "query_length", "holds nan"),
        (lambda model: model.bias(True), "query_length", "not a whole number"),
        (lambda model: model.bias(-1), "query_length", "is -1, but"),
        (lambda model: model.bias(heads=[]), "heads", "is empty"),
        (lambda model: model.bias(heads=[[0, 1]]), "heads", "not a whole number"),
    ],
)
def test_both_refuse_the_same_in_pythons_words(both, call, param, message):
    refusals = []
    for model in both.values():
        with pytest.raises(Error, match=message) as caught:
            call(model)
        refusals.append((caught.value.code, caught.value.param, caught.value.index, caught.value.cause))
    assert refusals[0] == refusals[1]
    assert caught.value.param == param


def test_a_query_that_fills_a_body_blames_no_document(both):
    with pytest.raises(Error, match=r"^The body is over") as caught:
        both["Client"].rerank("a" * 700, ["a", "b"])
    assert caught.value.index is None


def test_whole_floats_are_ids(model):
    assert model.encode(input_ids=np.array([[5.0, 6.0]]))[0].input_ids == [5, 6]
    assert model.bias(3.0, heads=2).position_bias.shape == (1, 1, 3, 3)


def test_tokenize_has_no_limit_in_tokens(model, tiny_checkpoint):
    texts = ["a " * 100, *(prose(3, seed) for seed in range(20))]
    assert [result.input_ids for result in model.tokenize(texts)] == tokenizer_of(tiny_checkpoint)(texts).input_ids


def test_a_result_shows_its_shapes_and_not_its_numbers(model):
    [result] = model.encode(input_ids=[5] * 70, output_qkv=True, heads=[0])
    assert "encoding=<float32 array of shape (70, 32)>" in repr(result)
    assert len(repr(result)) < 500


def test_threads_share_it(model):
    calls = [[prose(1 + seed, 10 * caller + seed) for seed in range(10)] for caller in range(8)]

    def embed(texts):
        return [result.embedding for result in model.encode(texts, pooling="mean")]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(embed, calls))
    assert_close(together, [embed(texts) for texts in calls], 1e-5)
