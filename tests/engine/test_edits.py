"""Reading and editing the encoder's sites, and replacing its bias, against transformers with hooks."""

import numpy as np
import pytest

from t5serve.engine.requests import DecodeRequest, EncodeRequest
from t5serve.engine.tasks import edits as edits_module
from tests.engine.conftest import encoder_of
from tests.engine.watching import start, wait_for, watched_engine
from tests.support.checkpoints import prose
from tests.support.hooks import encoded, hooked, spread
from tests.support.interventions import intervened, random_factors
from tests.support.reference import assert_close, decoder_reference, greedy_ids
from tests.support.serving import encode, engine_of, error_of

TEXTS = [prose(12), prose(30, seed=1), prose(4, seed=2)]
SITES = ("hidden_states", "head_outputs", "ffn_activations")
ALL_SITES = {"output_hidden_states": True, "output_head_outputs": True, "output_ffn": True}
FAMILIES = ["t5", "umt5", "bert", "marian"]


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).tolist()


def many_edits(tiny):
    """Each site in each layer, for one text and for all, with sets and adds that overlap."""
    d_kv = tiny.client.get("/info").json()["d_kv"]
    return [
        {"site": "residual", "layer": 0, "add": values(32)},
        {"site": "residual", "layer": 1, "positions": [2, -1], "add": values(2, 32)},
        {"site": "residual", "layer": -1, "input": 1, "positions": [2, 0], "set": values(32, seed=1)},
        {"site": "residual", "layer": 1, "input": 1, "positions": [0], "add": values(1, 32)},
        {"site": "head", "layer": 0, "head": 1, "input": 0, "set": values(d_kv)},
        {"site": "head", "layer": 0, "head": -1, "positions": [1], "add": values(d_kv, seed=1)},
        {"site": "head", "layer": 1, "head": 0, "input": 2, "add": values(d_kv, seed=2)},
        {"site": "ffn", "layer": 0, "input": 2, "positions": [3, 1, 0], "set": values(3, 48)},
        {"site": "ffn", "layer": 1, "add": values(48)},
    ]


def own(edits, index):
    return [edit for edit in edits if edit.get("input", index) == index]


def assert_as_hooked(encoder, result, fields, **changes):
    expected = encoded(encoder, result["input_ids"], **changes)
    for field in fields:
        assert_close(result[field], expected[field])
    if any(changes.values()):
        assert np.abs(expected["encoding"] - encoded(encoder, result["input_ids"])["encoding"]).max() > 0.01


@pytest.mark.parametrize("name", FAMILIES)
def test_each_site_is_read(family, name):
    tiny = family(name)
    for result in encode(tiny.client, text=TEXTS, **ALL_SITES):
        assert_as_hooked(tiny.encoder, result, SITES)


def test_layers_and_heads_select_from_the_sites(family):
    client = family("t5").client
    [whole] = encode(client, text=TEXTS[0], **ALL_SITES)
    [part] = encode(client, text=TEXTS[0], layers=[-1, 0, 1], heads=[2, 0], **ALL_SITES)
    assert_close(part["head_outputs"], whole["head_outputs"][[1, 0, 1]][:, [2, 0]], 0)
    assert_close(part["ffn_activations"], whole["ffn_activations"][[1, 0, 1]], 0)
    [alone] = encode(client, text=TEXTS[0], layers=[1], output_ffn=True)
    assert_close(alone["ffn_activations"], whole["ffn_activations"][1:], 0)
    assert (
        error_of(client.post("/encode", json={"text": "a", "heads": [0], "output_ffn": True}), 422)["param"] == "heads"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_edits_apply_in_order_and_show_in_what_is_read(family, name):
    tiny = family(name)
    edits = many_edits(tiny)
    for index, result in enumerate(encode(tiny.client, text=TEXTS, edits=edits, output_attentions=True, **ALL_SITES)):
        assert_as_hooked(tiny.encoder, result, [*SITES, "encoding", "attentions"], edits=own(edits, index))


def test_a_heads_output_is_masked_before_it_is_edited(family):
    client = family("t5").client
    edit = {"site": "head", "layer": 0, "head": 1, "add": values(8)}
    fields = {"text": TEXTS[0], "output_head_outputs": True, "layers": [0]}
    [plain] = encode(client, **fields)
    [result] = encode(client, **fields, head_mask=[[0.5, 0, 1], [1, 1, 1]], edits=[edit])
    expected = plain["head_outputs"] * np.array([0.5, 0, 1])[:, None, None]
    expected[0, 1] += edit["add"]
    assert_close(result["head_outputs"], expected)


def test_pads_count_among_an_edits_positions(family):
    tiny = family("t5")
    rows = values(9, 32)
    fields = {"input_ids": [5, 6, 7], "pad_to": 9, "padding": "masked", "pooling": "mean"}
    edits = [
        {"site": "residual", "layer": 1, "add": rows},
        {"site": "residual", "layer": 0, "positions": [-1], "set": values(32)},
    ]
    [result] = encode(tiny.client, **fields, edits=edits)
    expected = encoded(tiny.encoder, [5, 6, 7], [{"site": "residual", "layer": 1, "add": rows[:3]}])
    assert_close(result["embedding"], expected["encoding"].mean(axis=0))


@pytest.mark.parametrize("name", ["t5", "bert"])
@pytest.mark.parametrize("outputs", [{}, {"output_ffn": True, "layers": [1]}, ALL_SITES], ids=["none", "late", "all"])
def test_copies_of_a_text_keep_their_own_edits(family, name, outputs):
    """On the native kernels they share the layers before those edits."""
    tiny = family(name)
    texts = [TEXTS[0], TEXTS[2], TEXTS[0], TEXTS[0], TEXTS[2], TEXTS[0], TEXTS[0], TEXTS[2]]
    edits = [
        {"site": "residual", "layer": 1, "input": 0, "positions": [1], "set": values(32)},
        {"site": "residual", "layer": 1, "input": 2, "add": values(32, seed=1)},
        {"site": "ffn", "layer": 0, "input": 3, "add": values(48)},
        {"site": "head", "layer": 1, "head": 0, "input": 4, "set": values(8)},
        {"site": "ffn", "layer": 1, "input": 5, "add": values(48)},
        {"site": "residual", "layer": 0, "input": 7, "positions": [0], "add": values(32)},
    ]
    for index, result in enumerate(encode(tiny.client, text=texts, edits=edits, **outputs)):
        expected = encoded(tiny.encoder, result["input_ids"], own(edits, index))
        assert_close(result["encoding"], expected["encoding"])
        if outputs:
            assert_close(result["ffn_activations"], expected["ffn_activations"][outputs.get("layers", [0, 1])])


def test_texts_that_differ_in_more_than_their_ids_share_no_layers(family):
    tiny = family("bert")
    edits = [{"site": "ffn", "layer": 1, "add": values(48)}]
    ones = np.ones((2, 4)).tolist()
    columns = {
        "input_ids": [[2, 9, 30, 3]] * 4,
        "token_type_ids": [[0, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]],
        "head_mask": [ones, ones, ones, random_factors(2, 4, seed=0)],
    }
    for index, result in enumerate(encode(tiny.client, **columns, edits=edits)):
        [alone] = encode(tiny.client, **{name: column[index] for name, column in columns.items()}, edits=edits)
        assert_close(result["encoding"], alone["encoding"])


def test_requests_with_different_edits_share_a_batch(family):
    tiny = family("umt5")
    changes = [{"edits": [edit | {"input": 0}]} for edit in many_edits(tiny)[:6]] + [{}]
    overrides = [{"bias": values(3, 5, seed=seed)} for seed in (0, 1)]
    overflowing = {"edits": [{"site": "ffn", "layer": 0, "set": [1e9] * 48}]}
    with watched_engine(tiny) as (engine, encoder, _):
        with encoder.holding(0, lambda: start(engine, EncodeRequest(text="a"))):
            start(engine, EncodeRequest(text=TEXTS[2], **overflowing))
            jobs = [start(engine, EncodeRequest(text=TEXTS[2], **fields)) for fields in changes]
            jobs += [start(engine, EncodeRequest(text=TEXTS[2], bias_override=fields["bias"])) for fields in overrides]
        for job, fields in zip(jobs, changes + overrides, strict=True):
            assert_as_hooked(tiny.encoder, vars(wait_for(job)[0]), ["encoding"], **fields)
    assert max(map(len, encoder.batches)) == len(changes) + 1


@pytest.mark.parametrize("name", ["t5", "umt5", "marian"])
def test_the_decoder_reads_the_edited_encoding(family, name):
    tiny = family(name)
    edits = many_edits(tiny)
    for index, result in enumerate(encode(tiny.client, "/decode", text=TEXTS, edits=edits, max_new_tokens=4)):
        with hooked(tiny.encoder, own(edits, index)):
            assert result["target_ids"] == greedy_ids(tiny.model, result["input_ids"], 4)
            expected = decoder_reference(tiny.model, result["input_ids"], result["target_ids"])
        assert_close(result["logprobs"], expected["logprobs"])


@pytest.mark.parametrize("name", ["t5", "umt5", "bert"])
@pytest.mark.parametrize(("by_layer", "width"), [(False, 1), (False, 9), (True, 301)])
def test_the_bias_is_replaced_and_then_scaled(family, name, by_layer, width):
    tiny = family(name)
    num_heads = tiny.model.config.num_attention_heads
    bias = np.array(values(2, num_heads, width) if by_layer else values(num_heads, width))
    outputs = {"output_attentions": True, "output_position_bias": True, "output_head_stats": True}
    for result in encode(tiny.client, text=TEXTS, bias_override=bias.tolist(), bias_scale=-2, **outputs):
        expected = encoded(tiny.encoder, result["input_ids"], bias=-2 * bias)
        assert_close(result["encoding"], expected["encoding"])
        assert_close(result["attentions"], expected["attentions"])
        length = len(result["input_ids"])
        assert_close(result["position_bias"], [spread(table, length) for table in (bias if by_layer else [bias])])
        distances = np.abs(np.arange(length) - np.arange(length)[:, None])
        assert_close(result["head_distance"], (expected["attentions"] * distances).sum(axis=3).mean(axis=2))


def test_the_learned_bias_can_be_stated(family):
    client = family("umt5").client
    learned = np.array(client.get("/bias", params={"query_length": 129}).json()["position_bias"])
    stated = np.concatenate([learned[:, :, -1], learned[:, :, 0, 1:]], axis=2).tolist()
    fields = {"text": prose(200), "output_head_stats": True}
    [result], [plain] = encode(client, **fields, bias_override=stated), encode(client, **fields)
    for field in ("encoding", "head_buckets"):
        assert_close(result[field], plain[field], 1e-6)


def test_the_decoder_reads_the_encoding_of_a_replaced_bias(family):
    tiny = family("t5")
    bias = [[-1e300, 0, 0, 0, -1e300]] * 3
    [result] = encode(tiny.client, "/decode", text=TEXTS[1], target=TEXTS[2], bias_override=bias)
    with hooked(tiny.encoder, bias=np.maximum(bias, -1e9)):
        expected = decoder_reference(tiny.model, result["input_ids"], result["target_ids"])
    assert_close(result["logprobs"], expected["logprobs"])


@pytest.mark.parametrize("name", ["t5", "bert"])
@pytest.mark.parametrize(("pooling", "pool"), [("mean", np.mean), ("max", np.max), ("model", np.mean)])
def test_hidden_states_are_pooled(family, name, pooling, pool):
    tiny = family(name)
    fields = {"text": TEXTS[0], "pooling": pooling, "output_hidden_states": [2, 0, 1, 0], "pool_hidden_states": True}
    [plain] = encode(tiny.client, **fields)
    [padded] = encode(tiny.client, **fields, pad_to=60, padding="masked", normalize=True)
    expected = pool(encoded(tiny.encoder, plain["input_ids"])["hidden_states"][[2, 0, 1, 0]], axis=1)
    assert "hidden_states" not in plain
    assert_close(plain["layer_embeddings"], expected)
    assert_close(plain["embedding"], expected[0])
    assert_close(padded["layer_embeddings"], expected / np.linalg.norm(expected, axis=1, keepdims=True))


def test_one_span_of_the_hidden_states_is_pooled(family):
    tiny = family("t5")
    fields = {"text": "the river was", "pooling": "mean", "output_hidden_states": True, "pool_hidden_states": True}
    [result] = encode(tiny.client, **fields, spans=[[4, 13]])
    assert result["tokens"] == ["▁the", "▁river", "▁was", "</s>"]
    expected = encoded(tiny.encoder, result["input_ids"])["hidden_states"][:, 1:3].mean(axis=1)
    assert_close(result["layer_embeddings"], expected)
    error = error_of(tiny.client.post("/encode", json=fields | {"spans": [[0, 3], [4, 9]]}), 422)
    assert "has 2 spans, and pool_hidden_states pools one" in error["message"]


def test_one_text_is_encoded_once_for_its_several_targets(family):
    tiny = family("t5")
    edits = [{"site": "residual", "layer": 1, "input": 0, "add": values(32)}]
    mask = random_factors(2, 3, seed=0)
    request = DecodeRequest(text=TEXTS[2], target=["a", "the river", "cat"], edits=edits, decoder_head_mask=[mask])
    with watched_engine(tiny) as (engine, encoder, _):
        results = wait_for(start(engine, request))
    assert list(map(len, encoder.batches)) == [1]
    assert [result.text for result in results] == request.target
    model = intervened(tiny.model, decoder_head_mask=mask)
    for result in results:
        with hooked(encoder_of(model), edits):
            assert_close(result.logprobs, decoder_reference(model, result.input_ids, result.target_ids)["logprobs"])


@pytest.mark.parametrize("kind", [EncodeRequest, DecodeRequest])
def test_edits_count_in_a_requests_cost(family, kind):
    edits = [{"site": "ffn", "layer": 0, "input": 1, "set": values(200, 48)}]
    with engine_of(family("t5").bundle) as engine:
        plain, plain_memory = engine.plan(kind(input_ids=[[5] * 200] * 2))
        tasks, memory = engine.plan(kind(input_ids=[[5] * 200] * 2, edits=edits))
    assert tasks[0].step.work == plain[0].step.work < tasks[1].step.work
    assert memory.working_bytes >= plain_memory.working_bytes + 3 * 200 * 48 * 4


GOOD = {"site": "residual", "layer": 0, "add": [0] * 32}


@pytest.mark.parametrize("route", ["/encode", "/decode"])
@pytest.mark.parametrize(
    ("edit", "index", "cause"),
    [
        (7, None, "This is 7, not an object"),
        ({"layer": 0, "add": [0]}, None, "site is required"),
        (GOOD | {"site": "mlp"}, None, "site is 'mlp', but it should be 'residual', 'head' or 'ffn'"),
        (GOOD | {"position": [0]}, None, "Did you mean positions?"),
        (GOOD | {"layer": 2}, None, "layer has the index 2, but this model has 2. Use -2 to 1"),
        (GOOD | {"head": 0}, None, "goes with no other"),
        (GOOD | {"site": "head"}, None, "head is needed"),
        (GOOD | {"site": "head", "head": 3}, None, "head has the index 3"),
        (GOOD | {"site": "head", "head": 0}, None, "32 wide, and the site 'head' is 8 wide"),
        (GOOD | {"set": [0] * 32}, None, "either set or add"),
        (GOOD | {"add": None}, None, "either set or add"),
        (GOOD | {"add": [0, "1"]}, None, "add[1] is '1'"),
        (GOOD | {"add": [[0], [1e39]]}, None, "add[1][0] is 1e+39"),
        (GOOD | {"add": [[0] * 32, [0]]}, None, "1 wide"),
        (GOOD | {"add": [[0] * 32] * 3}, 1, "Input 1 has 2 tokens, and there are 3 rows"),
        (GOOD | {"add": [[0] * 32]}, 0, "Input 0 has 3 tokens, and there are 1 rows"),
        (GOOD | {"add": [[0] * 32], "positions": [0, 1]}, None, "2 positions and 1 rows"),
        (GOOD | {"positions": [2]}, 1, "Input 1 has 2 tokens, and positions has 2. Use -2 to 1"),
        (GOOD | {"positions": [0, 2**63]}, 0, "positions has 9223372036854775808"),
        (GOOD | {"positions": [1, -1]}, 1, "names one of them twice"),
        (GOOD | {"positions": []}, None, "at least 1 item"),
        (GOOD | {"input": 2}, None, "input is 2, and the last text is 1"),
        (GOOD | {"input": -1}, None, "input is -1"),
    ],
)
def test_a_bad_edit_is_refused_by_its_place(family, route, edit, index, cause):
    fields = {"input_ids": [[5, 6, 7], [5, 6]], "edits": [GOOD, edit]}
    error = error_of(family("t5").client.post(route, json=fields), 422)
    assert (error["param"], error["index"]) == ("edits", index)
    assert error["message"].startswith("edits[1]: ") and cause in error["message"]


def test_the_work_of_edits_is_bounded(family, monkeypatch):
    client = family("t5").client
    error = error_of(client.post("/encode", json={"input_ids": [5], "edits": [GOOD] * 27}), 422)
    assert "write 864 values, and the limit for its length is 832" in error["message"]
    monkeypatch.setattr(edits_module, "MAX_EDITED_TEXTS", 5)
    error = error_of(client.post("/encode", json={"input_ids": [[5]] * 3, "edits": [GOOD] * 2}), 422)
    assert (error["code"], error["param"]) == ("too_many_inputs", "edits")


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("/encode", {"edits": GOOD}, "should be a valid list"),
        ("/encode", {"bias_override": [[0, 0]] * 3}, "an even number"),
        ("/encode", {"bias_override": [[0]] * 2}, "has 2 heads. It needs the shape [3][2D + 1]"),
        ("/decode", {"bias_override": [[[0]] * 3] * 3}, "has 3 layers"),
        ("/decode", {"bias_override": [[0], [0], [0, 0, 0]]}, "rows of 1 and of 3"),
        ("/encode", {"pool_hidden_states": True, "pooling": "mean"}, 'Add "output_hidden_states": true'),
        ("/encode", {"pool_hidden_states": True, "output_hidden_states": True}, 'Add "pooling": "mean"'),
    ],
)
def test_other_bad_fields_are_explained(family, route, fields, cause):
    error = error_of(family("t5").client.post(route, json={"text": ["a", "b"], **fields}), 422)
    assert error["param"] == next(iter(fields))
    assert cause in error["message"]
