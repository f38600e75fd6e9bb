"""Any attention mask gives transformers' numbers, and only the rows that can differ are computed."""

import numpy as np
import pytest
import torch

from t5serve.engine.requests import DecodeRequest, EncodeRequest
from tests.support import checkpoints
from tests.support.reference import assert_close, model_of, seq2seq_of
from tests.support.serving import encode, engine_of, error_of, in_process, metric

TEXT = [5, 17, 40, 9, 33, 12, 1]
# By name: the ids, and their mask.
MASKED = {
    "right": (TEXT + [0] * 293, [1] * 7 + [0] * 293),
    "left": ([0] * 250 + TEXT, [0] * 250 + [1] * 7),
    "both sides": ([0] * 120 + TEXT + [0] * 130, [0] * 120 + [1] * 7 + [0] * 130),
    "holes": (TEXT + [0] * 200, [1, 0, 1, 1, 0, 0, 1] + [0] * 200),
    "a long hole": (TEXT + [8] * 200 + TEXT, [1] * 7 + [0] * 200 + [1] * 7),
    "hidden words among the pads": (TEXT + [0] * 150 + [6] + [0] * 150, [1] * 7 + [0] * 301),
    "a visible pad": (TEXT + [0] * 200, [1] * 8 + [0] * 199),
    "every other": (TEXT * 30, [0, 1] * 105),
}
ALL_IDS, ALL_MASKS = map(list, zip(*MASKED.values(), strict=True))


def expected_of(checkpoint, ids, mask):
    with torch.inference_mode():
        return model_of(checkpoint)(
            torch.tensor([ids]), torch.tensor([mask]), output_attentions=True, output_hidden_states=True
        )


@pytest.fixture(scope="module")
def engine(bundle_of, tiny_checkpoint):
    with engine_of(bundle_of(tiny_checkpoint, decoder=True)) as engine:
        yield engine


def test_any_masks_in_one_request(tiny, tiny_checkpoint):
    outputs = {"output_attentions": True, "output_hidden_states": True, "output_head_stats": True}
    results = encode(tiny, input_ids=ALL_IDS, attention_mask=ALL_MASKS, **outputs)
    for result, (ids, mask) in zip(results, MASKED.values(), strict=True):
        expected = expected_of(tiny_checkpoint, ids, mask)
        weights = torch.cat(expected.attentions)
        distances = (torch.arange(len(ids)) - torch.arange(len(ids))[:, None]).abs()
        is_real = torch.tensor(mask, dtype=bool)
        assert result["attention_mask"] == mask
        assert_close(result["encoding"], expected.last_hidden_state[0])
        assert_close(result["hidden_states"], torch.cat(expected.hidden_states))
        assert_close(result["attentions"], weights)
        assert_close(result["head_entropy"], torch.special.entr(weights).sum(-1)[:, :, is_real].mean(-1))
        assert_close(result["head_distance"] / 100, (weights * distances).sum(-1)[:, :, is_real].mean(-1) / 100)


@pytest.mark.parametrize("pooling", ["mean", "max", "first", "last"])
def test_hidden_tokens_are_zeroed_and_never_pooled(tiny, tiny_checkpoint, pooling):
    fields = {"input_ids": ALL_IDS, "attention_mask": ALL_MASKS, "pooling": pooling}
    zeroed = encode(tiny, **fields, padding="zeroed", keep_encoding=True)
    for result, alone, (ids, mask) in zip(zeroed, encode(tiny, **fields), MASKED.values(), strict=True):
        encoding = expected_of(tiny_checkpoint, ids, mask).last_hidden_state[0].numpy()
        rows = encoding[np.array(mask, bool)]
        pooled = {"mean": rows.mean(axis=0), "max": rows.max(axis=0), "first": rows[0], "last": rows[-1]}[pooling]
        assert_close(result["encoding"], encoding * np.array(mask)[:, None])
        assert_close(result["embedding"], pooled)
        assert_close(alone["embedding"], pooled)


@pytest.mark.parametrize(
    ("name", "options", "num_rows"),
    [
        ("right", {}, 7 + 91),
        ("left", {}, 91 + 7),
        ("both sides", {}, 91 + 7 + 91),
        ("hidden words among the pads", {}, 7 + 150 + 1 + 1),
        ("both sides", {"padding": "zeroed"}, 7),
        ("both sides", {"pooling": "mean"}, 7),
        ("right", {"bias_override": [[2, 1, 0, 1, 2]] * 3}, 7 + 2),
        ("right", {"bias_override": [[3] + [0] * 400] * 3}, 7 + 200),
        ("right", {"edits": [{"site": "residual", "layer": 0, "positions": [-5], "add": [1] * 32}]}, 300),
    ],
)
def test_only_the_rows_that_can_differ_are_computed(engine, name, options, num_rows):
    ids, mask = MASKED[name]
    [task], _ = engine.plan(EncodeRequest(input_ids=ids, attention_mask=mask, **options))
    assert len(task.text.ids) == num_rows


def test_another_bias_has_its_own_reach(engine):
    """An edit that adds nothing makes every row be computed."""
    ids, mask = MASKED["both sides"]
    bias = np.random.default_rng(0).normal(0, 3, (2, 3, 2 * 110 + 1)).tolist()
    fields = {"input_ids": ids, "attention_mask": mask, "bias_override": bias, "bias_scale": 1.5}
    [trimmed] = engine.run(EncodeRequest(**fields))
    [whole] = engine.run(EncodeRequest(**fields, edits=[{"site": "residual", "layer": 0, "add": [0] * 32}]))
    assert_close(trimmed.encoding, whole.encoding, 1e-5)


def test_a_model_with_absolute_positions_computes_every_pad(bundle_of, tmp_path):
    checkpoint = checkpoints.save_bert(tmp_path / "bert")
    ids, mask = [0] * 9 + TEXT + [0] * 100, [0] * 9 + [1, 1, 0, 1, 1, 1, 1] + [0] * 100
    expected = expected_of(checkpoint, ids, mask).last_hidden_state[0]
    with in_process(bundle_of(checkpoint)) as client:
        [result] = encode(client, input_ids=ids, attention_mask=mask)
        [pooled] = encode(client, input_ids=ids, attention_mask=mask, pooling="mean")
        refused = client.post("/encode", json={"input_ids": [0, 0], "attention_mask": [0, 0]})
    assert_close(result["encoding"], expected)
    assert_close(pooled["embedding"], expected[torch.tensor(mask, dtype=bool)].mean(dim=0))
    assert "positions make its tokens differ" in error_of(refused, 422)["message"]


def test_a_mask_with_no_ones_over_equal_ids(tiny, tiny_checkpoint):
    ids, mask = [0] * 150, [0] * 150
    expected = expected_of(tiny_checkpoint, ids, mask)
    [result] = encode(tiny, input_ids=ids, attention_mask=mask, output_attentions=True)
    assert_close(result["encoding"], expected.last_hidden_state[0])
    assert_close(result["attentions"], torch.cat(expected.attentions))
    [zeroed] = encode(tiny, input_ids=ids, attention_mask=mask, padding="zeroed")
    assert_close(zeroed["encoding"], np.zeros((150, 32)), 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_ids": [5, 0]}, "not all the same"),
        ({"pooling": "mean"}, "pooling has no token"),
        ({"output_head_stats": True}, "output_head_stats has no token"),
        ({"edits": [{"site": "residual", "layer": 0, "positions": [0], "add": [1] * 32}]}, "edits would"),
    ],
)
def test_a_mask_with_no_ones_is_refused_where_it_has_no_meaning(tiny, fields, cause):
    error = error_of(tiny.post("/encode", json={"input_ids": [0, 0], "attention_mask": [0, 0]} | fields), 422)
    assert cause in error["message"] and error["param"] == "attention_mask"


def test_the_decoder_attends_to_no_hidden_token(engine, tiny_checkpoint):
    all_ids, masks, target = [*ALL_IDS, [0] * 9], [*ALL_MASKS, [0] * 9], [7, 8, 1]
    fields = {"input_ids": all_ids, "attention_mask": masks, "target_ids": [target] * len(masks)}
    results = engine.run(DecodeRequest(**fields, output_attentions=True))
    for result, ids, mask in zip(results, all_ids, masks, strict=True):
        tensors = {"input_ids": ids, "attention_mask": mask, "labels": target}
        with torch.inference_mode():
            batch = {name: torch.tensor([values]) for name, values in tensors.items()}
            expected = seq2seq_of(tiny_checkpoint)(**batch, output_attentions=True, use_cache=False)
        assert_close(result.logprobs, expected.logits[0].log_softmax(-1)[range(3), target])
        assert_close(result.cross_attentions, torch.cat(expected.cross_attentions))


def test_the_decoder_refuses_pads_that_have_no_mask(bundle_of, tiny_checkpoint):
    with in_process(bundle_of(tiny_checkpoint, decoder=True)) as client:
        error = error_of(client.post("/decode", json={"input_ids": [[5, 6, 1], [5, 1, 0]]}), 422)
    assert (error["index"], error["param"]) == (1, "attention_mask")


@pytest.mark.parametrize("padding", ["attended", "masked", "zeroed"])
def test_the_metric_counts_every_position_and_usage_no_pad(tiny, padding):
    before = metric(tiny, "t5serve_tokens_total")
    reply = tiny.post("/encode", json={"input_ids": [TEXT, TEXT], "pad_to": 200, "padding": padding}).json()
    assert reply["usage"]["tokens"] == 2 * 7
    assert metric(tiny, "t5serve_tokens_total") - before == 2 * 200
