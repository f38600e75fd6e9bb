"""`TextEncoder` by itself, beside transformers' encoder. test_pipelines.py has it inside diffusers."""

import copy
import weakref
from unittest.mock import Mock

import pytest
import torch
import transformers

from t5serve import Client, Error, Model, TextEncoder
from tests.support.checkpoints import save_t5
from tests.support.serving import live
from tests.support.sockets import threaded

INPUT_IDS = torch.tensor([[5, 9, 7, 1], [8, 1, 0, 0]])
MASK = INPUT_IDS != 0
HOLES_AND_LEFT_PADS = torch.tensor([[1, 0, 1, 0], [0, 0, 1, 1]])  # Compel hides a word in order to weaken it


@pytest.fixture(scope="module")
def t5(tiny_checkpoint):
    model = transformers.T5EncoderModel.from_pretrained(tiny_checkpoint, attn_implementation="eager")
    return model.requires_grad_(False)


@pytest.fixture
def model(tiny_bundle):
    """Its `encode` records the calls."""
    with Model(tiny_bundle) as model:
        model.encode = Mock(wraps=model.encode)
        yield model


def sent_ids(model):
    return [list(map(list, call.kwargs["input_ids"])) for call in model.encode.call_args_list]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mask", [None, MASK, HOLES_AND_LEFT_PADS], ids=["none", "right", "any"])
def test_it_has_transformers_outputs(t5, tiny_bundle, mask):
    options = {"output_hidden_states": True, "output_attentions": True}
    with threaded(tiny_bundle) as server:
        encoder = copy.deepcopy(TextEncoder(server.url))
        outputs = encoder(INPUT_IDS, mask, **options)
        [encoding] = encoder(INPUT_IDS, mask, return_dict=False)
    expected = t5(INPUT_IDS, mask, **options)
    for name in ("last_hidden_state", "hidden_states", "attentions"):
        assert_close(outputs[name], expected[name])
    assert_close(encoding, expected[0])
    for size in ("d_model", "d_kv", "d_ff", "num_layers", "num_heads", "vocab_size"):
        assert getattr(encoder.config, size) == getattr(t5.config, size)


def test_zeroed_pads_are_zeros_and_are_not_sent(t5, model):
    encoder = TextEncoder(model, padding="zeroed")
    expected = t5(INPUT_IDS, MASK)[0] * MASK.unsqueeze(-1)
    assert_close(encoder(INPUT_IDS, MASK)[0], expected)
    assert sent_ids(model) == [[[5, 9, 7, 1], [8, 1]]]
    assert_close(encoder(INPUT_IDS, MASK, output_hidden_states=True)[0], expected)
    assert_close(encoder(INPUT_IDS)[0], t5(INPUT_IDS)[0])
    mask = HOLES_AND_LEFT_PADS
    assert_close(encoder(INPUT_IDS, mask)[0], t5(INPUT_IDS, mask)[0] * mask.unsqueeze(-1))
    assert not encoder(INPUT_IDS, torch.zeros_like(mask))[0].any()


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_reply_travels_in_the_encoders_dtype(model, name):
    dtype = getattr(torch, name)
    encoder = TextEncoder(model)
    exact = encoder(INPUT_IDS)[0]
    torch.testing.assert_close(encoder.to(dtype)(INPUT_IDS)[0], exact.to(dtype), atol=0, rtol=0)
    assert [call.kwargs["dtype"] for call in model.encode.call_args_list] == ["float32", name]


def test_the_last_distinct_prompts_are_cached(t5, model):
    encoder = TextEncoder(model, cache_size=2)
    for first_ids in ([5, 6, 5], [5], [7], [5], [6], [8, 9, 10, 6]):
        input_ids = torch.tensor([[first_id, 1] for first_id in first_ids])
        encodings = encoder(input_ids)[0]
        assert_close(encodings, t5(input_ids)[0])
        encodings.zero_()  # a caller may change what it was given
    assert [[ids[0] for ids in call] for call in sent_ids(model)] == [[5, 6], [7], [6], [8, 9, 10]]


def test_the_cache_tells_masks_apart_and_can_be_switched_off(t5, model):
    encoder = TextEncoder(model)
    for mask in (None, MASK, None):
        assert_close(encoder(INPUT_IDS, mask)[0], t5(INPUT_IDS, mask)[0])
    assert model.encode.call_count == 2
    uncached = TextEncoder(model, cache_size=0)
    for _ in range(2):
        uncached(INPUT_IDS)
    assert model.encode.call_count == 4


def test_an_error_names_the_row_of_the_batch_even_if_others_are_cached(model):
    encoder = TextEncoder(model)
    encoder(torch.tensor([[5, 1]]))
    with pytest.raises(Error, match="Input 1 has the id 256000, outside this model's 0 to 383"):
        encoder(torch.tensor([[5, 1], [256000, 1]]))


@pytest.mark.parametrize("option", [{"padding": "attended"}, {"cache_size": -1}, {"dtype": torch.float8_e4m3fn}])
def test_a_bad_option_is_named(model, option):
    with pytest.raises(Error) as caught:
        TextEncoder(model, **option)
    assert [caught.value.param] == list(option)


def test_a_restart_with_other_weights_of_the_same_width_is_refused(tiny_bundle, bundle_of, tmp_path):
    with live(tiny_bundle) as first:
        encoders = [TextEncoder(first.url), TextEncoder(Client(first.url))]
        encoders[0](INPUT_IDS[:1])
    with live(bundle_of(save_t5(tmp_path / "tiny", seed=1)), "--port", first.url.rpartition(":")[2]):
        for encoder in encoders:
            with pytest.raises(Error) as caught:
                encoder(INPUT_IDS)
            assert caught.value.code == "wrong_model"


def test_a_call_keeps_none_of_its_callers_locals_alive(model):
    class Trainer:
        text_encoder = None

        def cache_embeddings(self):
            vae = torch.nn.Linear(1, 1)
            is_alive = weakref.ref(vae)
            self.text_encoder(INPUT_IDS)
            del vae
            assert is_alive() is None

    trainer = Trainer()
    trainer.text_encoder = TextEncoder(model)
    trainer.cache_embeddings()


def test_it_can_be_compiled(t5, tiny_bundle):
    with threaded(tiny_bundle) as server:
        compiled = torch.compile(TextEncoder(server.url), backend="eager")
        assert_close(compiled(INPUT_IDS, MASK)[0], t5(INPUT_IDS, MASK)[0])


def test_a_move_to_fp8_changes_the_device_and_not_the_outputs_type(model):
    encoder = TextEncoder(model, torch.bfloat16).to("meta", torch.float8_e4m3fn)
    output = encoder(INPUT_IDS)[0]
    assert (output.dtype, output.device.type) == (encoder.dtype, encoder.device.type) == (torch.bfloat16, "meta")


def test_it_has_what_sd_scripts_looks_up(model):
    encoder = TextEncoder(model).to(torch.bfloat16)
    assert encoder.encoder.block[0].layer[0].SelfAttention.q.weight.dtype == torch.bfloat16
    assert list(encoder.parameters())[2].dtype == torch.bfloat16
