"""An entry of a config, or a tokenizer's setting, that changes the reference's result is honoured or refused."""

import json
import shutil

import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import transformers as hf
from hypothesis import given, settings

from t5serve.bundle.manifest import Classifier
from tests.export.helpers import assert_read_as, assert_serves, edit_json, export_error, open_checkpoint
from tests.support.checkpoints import prose, save_bert, save_codet5, save_cross_encoder, save_t5, save_umt5
from tests.support.serving import in_process
from tests.support.texts import TEXTS


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


def test_is_gated_act_and_dense_act_fn_override_feed_forward_proj(bundle_of, folder):
    edit_json(folder / "config.json", feed_forward_proj="relu", is_gated_act=True, dense_act_fn="silu")
    model = hf.T5EncoderModel.from_pretrained(folder)
    assert (model.config.is_gated_act, model.config.dense_act_fn) == (True, "silu")
    assert_serves(bundle_of(folder), model)


def test_the_only_embedding_table_may_be_the_decoders(folder):
    """As in MADLAD-400."""
    model = hf.T5ForConditionalGeneration.from_pretrained(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert_read_as(open_checkpoint(folder, decoder=True), model)


def test_a_config_with_no_model_type(folder):
    edit_json(folder / "config.json", model_type=None, architectures=["T5WithLMHeadModel"])
    checkpoint = open_checkpoint(folder)
    assert checkpoint.architecture.family == "t5"
    assert isinstance(checkpoint.tokenizer, hf.T5Tokenizer)
    edit_json(folder / "config.json", architectures=None)
    assert "has no model_type" in export_error(folder)


@pytest.mark.parametrize(
    ("file", "entry", "value"),
    [
        ("config.json", "auto_map", {"AutoModel": "modeling.Model"}),
        ("config.json", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("config.json", "is_decoder", True),
        ("config.json", "d_kv", "eight"),
        ("tokenizer_config.json", "auto_map", {"AutoTokenizer": ["own.Tokenizer", None]}),
        ("tokenizer_config.json", "split_special_tokens", True),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused_by_name(folder, file, entry, value):
    edit_json(folder / file, **{entry: value})
    assert entry in export_error(folder)


def test_a_tokenizer_for_a_larger_model_is_refused(tiny_checkpoint, tmp_path):
    small = save_t5(tmp_path, vocab_size=100)
    assert "embeddings for 100" in export_error(small, tokenizer=tiny_checkpoint)


def test_ankhs_residues_gain_no_leading_unknown_token(folder):
    """Its vocabulary has no mark for a word's start, which transformers' T5Tokenizer would put first."""
    pieces = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "A", "K", "M", "T"]]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    backend.add_special_tokens(["<pad>", "</s>", "<unk>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "spiece.model").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    assert open_checkpoint(folder).tokenizer("MKTA").input_ids == [5, 4, 6, 3, 1]


def as_dict(token, **more):
    return {"content": token, "lstrip": False, "normalized": False, "rstrip": False, "single_word": False, **more}


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "spiece.model"])
@pytest.mark.parametrize(
    ("file", "more"),
    [
        ("special_tokens_map.json", {}),
        ("tokenizer_config.json", {}),
        ("tokenizer_config.json", {"__type": "AddedToken"}),
    ],
    ids=str,
)
def test_t5s_special_tokens_may_be_dicts(folder, vocabulary, file, more):
    """As in FLUX, SD3, ComfyUI and most fine-tuned T5s."""
    text = "the <extra_id_0> cat</s> 世 <pad>"
    expected = hf.AutoTokenizer.from_pretrained(folder)(text).input_ids
    for other in {"tokenizer.json", "spiece.model"} - {vocabulary}:
        (folder / other).unlink()
    named = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    sentinels = [as_dict(f"<extra_id_{index}>", **more) for index in range(100)]
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=None)
    edit_json(folder / file, **{name: as_dict(token, **more) for name, token in named.items()})
    edit_json(folder / file, additional_special_tokens=sentinels)

    tokenizer = open_checkpoint(folder).tokenizer
    assert tokenizer(text).input_ids == expected
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id) == (0, 1, 2)


def test_codet5s_special_tokens_may_be_dicts(tmp_path):
    folder = save_codet5(tmp_path)
    expected = hf.AutoTokenizer.from_pretrained(folder)("the cat").input_ids
    flags = {"single_word": False, "lstrip": True, "rstrip": False, "normalized": True}
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "</s>", **flags})
    edit_json(folder / "special_tokens_map.json", additional_special_tokens=[{"content": "<extra_id_0>", **flags}])
    tokenizer = open_checkpoint(folder).tokenizer
    sentinel = tokenizer.convert_tokens_to_ids("<extra_id_0>")
    assert tokenizer("the cat <extra_id_0>").input_ids == [*expected[:-1], sentinel, expected[-1]]


def test_wans_umt5_keeps_its_own_unknown_id_and_its_bytes(tmp_path):
    """Its tokenizer's config names T5Tokenizer, which takes id 2 for the unknown token."""
    folder = save_umt5(tmp_path)
    as_saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    as_saved.no_truncation()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="T5Tokenizer", extra_ids=0)
    tokenizer = open_checkpoint(folder).tokenizer
    assert tokenizer.unk_token_id == 3
    assert tokenizer("the 世 cat").input_ids == as_saved.encode("the 世 cat").ids


def test_a_umt5_with_only_spiece_model_gives_sentencepieces_ids(tmp_path):
    folder = save_umt5(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    tokenizer = open_checkpoint(folder).tokenizer
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(TEXTS.filter(lambda text: "<" not in text and "▁" not in text))  # SentencePiece reads no special token
    def same_ids(text):
        assert tokenizer(text).input_ids == pieces.encode(text, add_eos=True)

    same_ids()
    assert tokenizer(prose(50)).input_ids == pieces.encode(prose(50), add_eos=True)


def test_tokens_that_are_added_to_a_spiece_model_keep_their_ids(tmp_path):
    folder = save_umt5(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    edit_json(folder / "config.json", vocab_size=1000)
    next_id = len(open_checkpoint(folder).tokenizer)
    settings = {"added_tokens_decoder": {next_id: {"content": "<new>"}}, "truncation_side": "left"}
    edit_json(folder / "tokenizer_config.json", **settings)
    tokenizer = open_checkpoint(folder).tokenizer
    assert (tokenizer("<new>").input_ids, tokenizer.truncation_side) == ([next_id, 1], "left")

    edit_json(folder / "added_tokens.json", **{"<far>": next_id + 5})
    assert "<far> cannot get its id" in export_error(folder)


def test_an_added_token_may_stand_where_t5s_sentinels_would(tmp_path):
    folder = save_umt5(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    num_pieces = len(sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")))
    edit_json(folder / "config.json", vocab_size=1000)
    edit_json(folder / "added_tokens.json", **{"<new>": num_pieces})
    assert open_checkpoint(folder).tokenizer("<new>").input_ids == [num_pieces, 1]


def test_a_cross_encoder_keeps_its_head_and_its_length_limit(tmp_path):
    assert open_checkpoint(save_cross_encoder(tmp_path)).classifier == Classifier(max_length=128)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=40)
    assert open_checkpoint(tmp_path).classifier == Classifier(max_length=40)


def test_another_head_is_named_as_left_out(tmp_path, capsys):
    assert open_checkpoint(save_cross_encoder(tmp_path / "three", num_labels=3)).classifier is None
    assert "without the head that classifier." in capsys.readouterr().err
    assert open_checkpoint(save_bert(tmp_path / "plain")).classifier is None
    assert "head" not in capsys.readouterr().err


def test_a_decoder_is_refused_where_the_family_has_none(tmp_path):
    assert "has no decoder" in export_error(save_bert(tmp_path), decoder=True)


def test_bert_with_another_kind_of_positions_is_refused(tmp_path):
    edit_json(save_bert(tmp_path) / "config.json", position_embedding_type="relative_key")
    assert "position_embedding_type" in export_error(tmp_path)


def test_settings_for_generation_are_applied_or_listed(bundle_of, folder):
    tasks = {"summarization": {"prefix": "summarize: ", "min_length": 30}}
    edit_json(folder / "config.json", task_specific_params=tasks)
    edit_json(folder / "generation_config.json", num_beams=4, suppress_tokens=[7], eos_token_id=[1, 9])
    edit_json(folder / "generation_config.json", bad_words_ids=[[8], [5, 6]], do_sample=False)
    decoding = open_checkpoint(folder, decoder=True).decoding
    assert (decoding.banned_ids, decoding.end_ids) == ([7, 8], [1, 9])

    with in_process(bundle_of(folder, decoder=True)) as client:
        listed = client.get("/info").json()["generation_not_applied"]
    assert listed == {"num_beams": 4, "bad_words_ids": [[5, 6]], "task_specific_params": tasks}
