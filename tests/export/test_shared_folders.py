"""A file of weights among other files: its own config is applied, and another model's is left alone."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf

from t5serve.bundle.cache import find_bundle
from t5serve.bundle.keys import cache_key
from t5serve.bundle.options import ExportOptions
from tests.compatibility.second_program import BUNDLES
from tests.export.helpers import assert_read_as, assert_serves, edit_json, export_error, open_checkpoint
from tests.export.test_gguf import SIZES as GGUF_SIZES
from tests.export.test_gguf import Type, write_gguf
from tests.support.checkpoints import GATED, save_bert, save_t5, save_umt5, seeded

SILU = {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 1e-3, "relative_attention_max_distance": 40}


@pytest.fixture
def file(tmp_path):
    """Beside its config and its tokenizer, under a name that transformers would not give it."""
    folder = save_t5(tmp_path / "model", **SILU)
    return (folder / "model.safetensors").rename(folder / "encoder_final.safetensors")


def test_its_own_config_is_applied(bundle_of, file):
    config = hf.T5Config.from_pretrained(file.parent)
    model = seeded(hf.T5ForConditionalGeneration, config)

    assert_serves(bundle_of(file), model.encoder)
    assert_read_as(open_checkpoint(file.parent, filename=file.name, decoder=True), model)


def test_a_gguf_files_own_config_is_applied(tiny_checkpoint, tmp_path):
    model = seeded(hf.T5EncoderModel, hf.T5Config(**GGUF_SIZES | SILU))
    model.config.save_pretrained(tmp_path)
    assert_read_as(
        open_checkpoint(write_gguf(tmp_path / "t5.gguf", model, Type.Q8_0), tokenizer=tiny_checkpoint), model
    )


def test_with_its_own_config_a_file_may_be_of_any_family(tmp_path):
    file = (save_bert(tmp_path) / "model.safetensors").rename(tmp_path / "best.safetensors")
    assert open_checkpoint(file).architecture.family == "bert"


@pytest.mark.parametrize("by_filename", [False, True])
@pytest.mark.parametrize(
    "entries",
    [{"d_ff": 64}, {"num_layers": 3}, {"model_type": "umt5"}, {"model_type": "t2v"}, {"model_type": "bert"}],
    ids=str,
)
def test_another_models_config_is_left_alone(file, capsys, entries, by_filename):
    edit_json(file.with_name("config.json"), **entries)
    checkpoint = open_checkpoint(file.parent, filename=file.name) if by_filename else open_checkpoint(file)

    assert (checkpoint.architecture.family, checkpoint.architecture.activation) == ("t5", "gelu_tanh")
    assert "is another model's, and is ignored" in capsys.readouterr().err


def test_a_config_that_may_be_its_own_is_never_passed_over(file):
    edit_json(file.with_name("config.json"), is_decoder=True)
    assert "is_decoder" in export_error(file)
    edit_json(file.with_name("config.json"), is_decoder=None, dense_act_fn="mish")
    assert "'mish' is not supported" in export_error(file)
    file.with_name("config.json").write_text('{"model_type": "t5",')
    assert "is not JSON" in export_error(file)


def test_another_models_tokenizer_is_not_taken(file, tmp_path):
    shared = save_bert(tmp_path / "shared")
    assert "is not a T5's" in export_error(shutil.copy(file, shared))


def test_a_bundle_that_was_cached_without_the_config_is_made_again(file, tmp_path, exporter_in_process):
    source = ExportOptions(model=str(file))
    stem = cache_key(source).partition(".")[0]
    shutil.copytree(BUNDLES / "t5", tmp_path / "cache" / f"{stem}.2.4")  # as the last release named it

    assert find_bundle(source, tmp_path / "cache").manifest.architecture.activation == "silu"


def as_wan_names_them(model):
    tensors = {"token_embedding.weight": model.shared.weight, "norm.weight": model.encoder.final_layer_norm.weight}
    for index, block in enumerate(model.encoder.block):
        attention, feed_forward = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        modules = {
            "norm1": block.layer[0].layer_norm,
            **{f"attn.{name}": getattr(attention, name) for name in "qkvo"},
            "pos_embedding.embedding": attention.relative_attention_bias,
            "norm2": block.layer[1].layer_norm,
            "ffn.gate.0": feed_forward.wi_0,  # the one that is activated
            "ffn.fc1": feed_forward.wi_1,
            "ffn.fc2": feed_forward.wo,
        }
        tensors |= {f"blocks.{index}.{name}.weight": module.weight for name, module in modules.items()}
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


@pytest.mark.parametrize(("suffix", "save"), [("pth", torch.save), ("safetensors", safetensors.torch.save_file)])
def test_wans_repository(tmp_path, suffix, save):
    """Its config.json is the video model's, and its tokenizer lies in a subfolder."""
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**GATED)).bfloat16().float()
    file = tmp_path / f"models_t5_umt5-xxl-enc-bf16.{suffix}"
    save(as_wan_names_them(model), file)
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "WanModel", "model_type": "t2v"}))
    save_umt5(tmp_path / "google/umt5-xxl")

    assert_read_as(open_checkpoint(tmp_path, filename=file.name, tokenizer="google/umt5-xxl"), model)
    assert_read_as(open_checkpoint(file, tokenizer="google/umt5-xxl"), model)
    assert f"such as {file.name}, name it with --filename" in export_error(tmp_path)

    save(as_wan_names_them(model) | {"blocks.1.attn.q.bias": torch.ones(24)}, file)
    assert "SelfAttention.q.bias" in export_error(file, tokenizer="google/umt5-xxl")
