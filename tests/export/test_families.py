"""The T5 family's other members and file layouts, on seeded weights."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from hypothesis import given, settings

from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from t5serve_export.checkpoint.loader import fetch_checkpoint
from t5serve_export.checkpoint.tensor_files import open_tensors
from tests.support.checkpoints import prose, save_byt5, save_codet5, save_mt5, save_prot_t5, save_t5, save_umt5
from tests.support.reference import assert_close, plain_reference
from tests.support.serving import encode, error_of, in_process
from tests.support.texts import TEXTS


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def checkpoint_of(save):
        if not (folder := root / save.__name__).exists():
            save(folder)
        return folder

    return checkpoint_of


@pytest.mark.parametrize("save", [save_mt5, save_umt5, save_byt5, save_codet5, save_prot_t5])
@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_a_family_matches_transformers(bundle_of, checkpoint_of, save):
    folder = checkpoint_of(save)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForTextEncoding.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(TEXTS)
    def same_ids(text):
        [result] = client.post("/tokenize", json={"text": text}).json()["results"]
        assert result["input_ids"] == tokenizer(text).input_ids

    with in_process(bundle_of(folder)) as client:
        same_ids()
        texts = ["", "Héllo 世界 </s>", prose(9), prose(400)]
        results = encode(client, text=texts, output_attentions=True, max_length=600, truncate=True)
    for text, result in zip(texts, results, strict=True):
        assert result["input_ids"] == tokenizer(text, truncation=True, max_length=600).input_ids
        expected = plain_reference(model, result["input_ids"])
        assert_close(result["encoding"], expected["encoding"])
        assert_close(result["attentions"], expected["attentions"])


def test_umt5_has_a_table_in_each_layer_of_both_stacks(bundle_of, checkpoint_of):
    model = hf.UMT5ForConditionalGeneration.from_pretrained(checkpoint_of(save_umt5)).requires_grad_(False)
    with in_process(bundle_of(checkpoint_of(save_umt5))) as client:
        for stack in ("encoder", "decoder"):
            blocks = getattr(model, stack).block
            expected = torch.cat([blocks[i].layer[0].SelfAttention.compute_bias(9, 9) for i in (-1, 0)])
            reply = client.get(f"/bias?query_length=9&layers=-1&layers=0&stack={stack}").json()
            assert_close(np.float32(reply["position_bias"]), expected, 0)
        [result] = encode(client, input_ids=[5] * 9, output_position_bias=True, layers=[1])
    assert_close(result["position_bias"], model.encoder.block[1].layer[0].SelfAttention.compute_bias(9, 9), 0)


def test_each_byte_of_a_character_has_that_characters_offsets(bundle_of, checkpoint_of):
    with in_process(bundle_of(checkpoint_of(save_byt5))) as client:
        assert encode(client, text="aé世b")[0]["offsets"] == [[0, 1], *[[1, 2]] * 2, *[[2, 3]] * 3, [3, 4], [0, 0]]


def test_a_checkpoint_with_no_decoder_says_so(bundle_of, checkpoint_of):
    with in_process(bundle_of(checkpoint_of(save_prot_t5))) as client:
        assert error_of(client.get("/bias?stack=decoder"), 422)["code"] == "unsupported_output"
    with pytest.raises(SetupError, match="holds only an encoder"):
        bundle_of(checkpoint_of(save_prot_t5), decoder=True)


@pytest.mark.parametrize(("save", "has_decoder"), [(save_mt5, True), (save_prot_t5, False)])
def test_decoder_is_suggested_only_where_the_checkpoint_has_one(bundle_of, checkpoint_of, save, has_decoder):
    with in_process(bundle_of(checkpoint_of(save))) as client:
        for route, body in {"/decode": {"text": "a"}, "/rerank": {"query": "a", "texts": ["b"]}}.items():
            assert ("--decoder" in error_of(client.post(route, json=body), 422)["message"]) == has_decoder


def test_only_the_shards_that_are_needed_are_read(checkpoint_of):
    folder = checkpoint_of(save_umt5)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    names = {path.name for path in fetch_checkpoint(ExportOptions(model=str(folder))).weight_files}
    assert {shards[name] for name in shards if name.startswith("encoder.")} <= names < set(shards.values())


def test_a_diffusers_layout(bundle_of, tiny_checkpoint, tiny, tmp_path):
    pipeline = tmp_path / "pipeline"
    hf.T5EncoderModel.from_pretrained(tiny_checkpoint).save_pretrained(pipeline / "text_encoder_2")
    hf.AutoTokenizer.from_pretrained(tiny_checkpoint).save_pretrained(pipeline / "tokenizer_2")
    with in_process(bundle_of(pipeline, subfolder="text_encoder_2", tokenizer="tokenizer_2")) as client:
        assert_close(encode(client, text="Hello")[0]["encoding"], encode(tiny, text="Hello")[0]["encoding"])
    paired = fetch_checkpoint(ExportOptions(model=str(pipeline), subfolder="text_encoder_2"))
    assert paired.tokenizer.name_or_path.endswith("tokenizer_2")

    shutil.rmtree(pipeline / "tokenizer_2")
    with pytest.raises(SetupError, match="--tokenizer"):
        fetch_checkpoint(ExportOptions(model=str(pipeline), subfolder="text_encoder_2"))
    with pytest.raises(SetupError, match="--subfolder"):
        fetch_checkpoint(ExportOptions(model=str(pipeline)))


def test_a_checkpoints_code_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"shared.weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="Cannot read the weights"):
        open_tensors([tmp_path / "pytorch_model.bin"])
    assert not (tmp_path / "ran").exists()


def test_a_model_that_gives_nan_is_not_exported(bundle_of, tmp_path):
    folder = save_t5(tmp_path / "broken")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["encoder.final_layer_norm.weight"][0] = torch.nan
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match="not finite"):
        bundle_of(folder)
