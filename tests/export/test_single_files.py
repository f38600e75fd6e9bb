"""One file of weights with no config, in the forms that ComfyUI and trainers write."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import sentencepiece
import torch
import transformers as hf

from t5serve.bundle.cache import export
from t5serve.bundle.options import ExportOptions
from t5serve.errors import SetupError
from tests.export.helpers import TEXTS, assert_read_as, assert_serves, edit_json, export_error, open_checkpoint
from tests.support.checkpoints import GATED, SIZES, seeded, train_spiece

FP8 = torch.float8_e4m3fn


@pytest.fixture
def model():
    return seeded(hf.T5EncoderModel, hf.T5Config(**GATED))


def save(path, tensors):
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    return path


def with_prefix(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def as_bytes(content):
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def round_to(model, dtype):
    """The tensors for a file. The model is left with the same values."""
    tensors = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    model.load_state_dict(tensors)
    return tensors


def scale_to_fp8(model, scale_name):
    """The tensors for a file. The model is left with the dequantized weights."""
    tensors = model.state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.abs().max() / torch.finfo(FP8).max
            tensors[f"{name}.weight"] = (layer.weight / scale).to(FP8)
            tensors[f"{name}.{scale_name}"] = scale
            layer.weight.copy_(tensors[f"{name}.weight"].float() * scale)
    return tensors


def test_an_fp16_file_is_served_and_the_assumptions_are_printed(bundle_of, model, tiny_checkpoint, tmp_path, capsys):
    file = save(tmp_path / "t5xxl_fp16.safetensors", round_to(model, torch.float16))
    open_checkpoint(file, tokenizer=tiny_checkpoint)
    assert "feed_forward_proj=gated-gelu" in capsys.readouterr().err
    results = assert_serves(bundle_of(file, tokenizer=str(tiny_checkpoint)), model)
    expected_ids = hf.AutoTokenizer.from_pretrained(tiny_checkpoint)(TEXTS).input_ids
    assert [result["input_ids"] for result in results] == expected_ids


def test_a_scaled_umt5_is_served_with_the_tokenizer_that_it_holds(bundle_of, tmp_path):
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**GATED))
    train_spiece(tmp_path / "pieces", vocab_size=320, byte_fallback=True, bos_id=2, unk_id=3)
    spiece = (tmp_path / "pieces" / "spiece.model").read_bytes()
    extras = {"scaled_fp8": torch.empty(0, dtype=FP8), "spiece_model": as_bytes(spiece)}
    file = save(tmp_path / "umt5_xxl_fp8_e4m3fn_scaled.safetensors", scale_to_fp8(model, "scale_weight") | extras)
    results = assert_serves(bundle_of(file), model)
    expected_ids = sentencepiece.SentencePieceProcessor(model_proto=spiece).encode(TEXTS, add_eos=True)
    assert [result["input_ids"] for result in results] == expected_ids


def test_pile_t5s_bare_tokenizer_is_read_only_where_it_is_named(tmp_path):
    """It is Llama's: a BPE that keeps every space, with no pad."""
    ids = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}
    rules = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    train_spiece(tmp_path, model_type="bpe", vocab_size=350, **ids, **rules)
    pieces = (tmp_path / "spiece.model").rename(tmp_path / "tokenizer.model")
    file = save(tmp_path / "pile.safetensors", seeded(hf.UMT5EncoderModel, hf.UMT5Config(**GATED)).state_dict())
    assert "holds no tokenizer" in export_error(file)

    tokenizer = open_checkpoint(file, tokenizer=tmp_path).tokenizer
    texts = [*TEXTS, " the  river\n\tcafé 河 "]
    assert tokenizer(texts).input_ids == sentencepiece.SentencePieceProcessor(str(pieces)).encode(texts, add_eos=True)
    assert tokenizer.pad_token == "<s>"


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.float8_e5m2], ids=str)
def test_other_float_types(model, tiny_checkpoint, tmp_path, dtype):
    file = save(tmp_path / "t5.safetensors", round_to(model, dtype))
    assert_read_as(open_checkpoint(file, tokenizer=tiny_checkpoint), model)


def test_comfyuis_later_names_for_scales(model, tiny_checkpoint, tmp_path):
    layer = "encoder.block.0.layer.0.SelfAttention.q"
    tensors = scale_to_fp8(model, "weight_scale") | {f"{layer}.input_scale": torch.tensor(3.0)}
    tensors[f"{layer}.comfy_quant"] = as_bytes(json.dumps({"format": "float8_e4m3fn"}).encode())
    assert_read_as(open_checkpoint(save(tmp_path / "fp8.safetensors", tensors), tokenizer=tiny_checkpoint), model)

    tensors[f"{layer}.comfy_quant"] = as_bytes(json.dumps({"format": "nvfp4"}).encode())
    assert "nvfp4" in export_error(save(tmp_path / "fp4.safetensors", tensors), tokenizer=tiny_checkpoint)
    tensors[f"{layer}.comfy_quant"] = as_bytes(b"no JSON")
    assert "unknown format" in export_error(save(tmp_path / "odd.safetensors", tensors), tokenizer=tiny_checkpoint)


def test_scales_for_blocks_are_refused(model, tiny_checkpoint, tmp_path):
    tensors = scale_to_fp8(model, "weight_scale")
    tensors["encoder.block.0.layer.0.SelfAttention.q.weight_scale"] = torch.ones(2, 2)
    assert "shape [2, 2]" in export_error(save(tmp_path / "blocks.safetensors", tensors), tokenizer=tiny_checkpoint)


def test_options_that_do_not_fit_a_file_are_refused(tiny_checkpoint):
    file = tiny_checkpoint / "model.safetensors"
    assert "--revision is for models on the Hub" in export_error(file, revision="main")
    assert "leave out --subfolder" in export_error(file, subfolder="text_encoder")
    assert "the folder that holds it" in export_error(file, tokenizer=tiny_checkpoint / "tokenizer.json")
    assert "not a file of weights" in export_error(tiny_checkpoint / "config.json")


def test_the_t5_in_a_file_with_a_whole_pipeline(model, tiny_checkpoint, tmp_path):
    tensors = with_prefix("text_encoders.t5xxl.transformer.", model.state_dict())
    tensors["vae.encoder.conv_in.weight"] = torch.ones(2)
    assert_read_as(open_checkpoint(save(tmp_path / "flux.safetensors", tensors), tokenizer=tiny_checkpoint), model)


@pytest.mark.parametrize(
    "name", ["text_encoders.spiece_model", "text_encoders.umt5xxl.spiece_model"], ids=["Wan, ACE-Step", "HunyuanDiT"]
)
def test_an_all_in_one_files_own_tokenizer_is_used(tmp_path, name):
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**GATED))
    train_spiece(tmp_path / "pieces", vocab_size=320, byte_fallback=True, bos_id=2, unk_id=3)
    spiece = (tmp_path / "pieces" / "spiece.model").read_bytes()
    tensors = with_prefix("text_encoders.umt5xxl.transformer.", model.state_dict())
    tensors |= {name: as_bytes(spiece), "text_encoders.gemma2_2b.spiece_model": as_bytes(b"another model's")}
    checkpoint = open_checkpoint(save(tmp_path / "all-in-one.safetensors", tensors))

    assert_read_as(checkpoint, model)
    expected_ids = sentencepiece.SentencePieceProcessor(model_proto=spiece).encode(TEXTS, add_eos=True)
    assert checkpoint.tokenizer(TEXTS).input_ids == expected_ids


@pytest.mark.parametrize(
    "wrap",
    [
        lambda stack: stack,
        lambda stack: {"model": with_prefix("text_model.", stack) | {"head.weight": torch.ones(2, 32)}},
        lambda stack: {
            "epoch": 3,
            "state_dict": with_prefix("module.text_tower.encoder.", stack) | {"module.logit_scale": torch.ones(())},
            "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]},
        },
    ],
    ids=["alone", "in a class of the user's", "as Glyph-ByT5's trainer saves it"],
)
def test_the_state_dict_of_the_encoders_stack(model, tiny_checkpoint, tmp_path, wrap):
    torch.save(wrap(model.encoder.state_dict()), tmp_path / "byt5_model.pt")
    assert_read_as(open_checkpoint(tmp_path / "byt5_model.pt", tokenizer=tiny_checkpoint), model)


def test_a_pickle_without_exactly_one_encoder_or_with_code_is_refused(model, tiny_checkpoint, tmp_path):
    state = model.state_dict()
    contents = {
        "holds no tensors": {"epoch": 3},
        "several T5 encoders": {"model": state, "ema": state},
        "a pickled argparse.Namespace": {"model": state, "args": argparse.Namespace()},
    }
    for cause, content in contents.items():
        torch.save(content, tmp_path / "run.ckpt")
        assert cause in export_error(tmp_path / "run.ckpt", tokenizer=tiny_checkpoint)


def test_a_umt5_with_a_tokenizer_that_names_no_pad_token(bundle_of, tiny_checkpoint, tmp_path):
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**GATED))
    file = save(tmp_path / "umt5.safetensors", model.state_dict())
    tokenizer_file = Path(shutil.copy(tiny_checkpoint / "tokenizer.json", tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    results = assert_serves(bundle_of(file), model)
    assert [result["input_ids"] for result in results] == hf.AutoTokenizer.from_pretrained(tiny_checkpoint)(
        TEXTS
    ).input_ids

    tokenizer_file.write_text(tokenizer_file.read_text().replace("<pad>", "<s>"))
    assert '"pad_token"' in export_error(file)


def test_a_file_with_no_gate_is_a_t5_1_0_and_can_have_a_decoder(tiny_checkpoint, tmp_path):
    model = seeded(hf.T5ForConditionalGeneration, hf.T5Config(**SIZES, decoder_start_token_id=0))
    save(tmp_path / "t5.safetensors", model.state_dict())
    assert_read_as(open_checkpoint(tmp_path, filename="t5.safetensors", tokenizer=tiny_checkpoint, decoder=True), model)


def test_a_file_needs_a_tokenizer_and_a_folder_needs_a_filename(model, tmp_path):
    file = save(tmp_path / "t5xxl.safetensors", model.state_dict())
    assert "--tokenizer" in export_error(file)
    assert "t5xxl.safetensors, name it with --filename" in export_error(tmp_path)
    assert "has no t5xl.safetensors" in export_error(tmp_path, filename="t5xl.safetensors")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name: name.replace("encoder.", "decoder."), "holds only a decoder"),
        (lambda name: name.replace("encoder.block", "text_model.layers"), "is not a T5 encoder"),
        (lambda name: name.replace("final_layer_norm", "last_norm"), "encoder.last_norm.weight"),
    ],
)
def test_a_file_that_is_no_t5_encoder_is_refused(model, tiny_checkpoint, tmp_path, change, cause):
    tensors = {change(name): tensor for name, tensor in model.state_dict().items()}
    assert cause in export_error(save(tmp_path / "other.safetensors", tensors), tokenizer=tiny_checkpoint)


@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize(
    ("parts", "how"),
    [
        ({"qweight": torch.ones(32, 3).int(), "scales": torch.ones(1, 24)}, "with AWQ or GPTQ"),
        ({"weight": torch.ones(384, 1).byte(), "weight.absmax": torch.ones(12)}, "with bitsandbytes"),
        ({"weight._data": torch.ones(24, 32).to(FP8), "weight._scale": torch.ones(24, 1)}, "with Quanto"),
        ({"weight": torch.ones(24, 32).char()}, "to integers"),
    ],
)
def test_other_quantizations_are_named(model, tiny_checkpoint, tmp_path, capsys, parts, how, with_config):
    module = "encoder.block.0.layer.0.SelfAttention.q."
    tensors = model.state_dict()
    del tensors[f"{module}weight"]
    if with_config:
        model.config.save_pretrained(tmp_path)
    file = save(tmp_path / "t5.safetensors", tensors | with_prefix(module, parts))

    message = export_error(file, tokenizer=tiny_checkpoint)
    assert f"is quantized {how}" in message
    assert "scaled fp8, and GGUF" in message
    assert "another model's" not in capsys.readouterr().err


def test_a_truncated_file_gets_one_line_and_leaves_nothing(tiny_checkpoint, tmp_path, exporter_in_process):
    file = tmp_path / "cut.safetensors"
    file.write_bytes((tiny_checkpoint / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"^[^\n]*cut short[^\n]*$"):
        export(ExportOptions(model=str(file), tokenizer=str(tiny_checkpoint)), tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == [file]


def test_a_variant_is_read_if_it_is_named_or_alone(model, tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "variants")
    model.bfloat16().save_pretrained(folder, variant="bf16", max_shard_size="20KB")
    model.float()
    assert_read_as(open_checkpoint(folder, filename="model.safetensors.index.bf16.json"), model)
    assert open_checkpoint(folder).weight_files == [folder / "model.safetensors"]

    (folder / "model.safetensors").unlink()
    assert_read_as(open_checkpoint(folder), model)
    model.save_pretrained(folder, variant="ema")
    assert "several variants" in export_error(folder)
    assert_read_as(open_checkpoint(folder / "model.ema.safetensors"), model)
