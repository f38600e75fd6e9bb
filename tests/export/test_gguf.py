"""GGUF files, from llama.cpp and from other converters."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers as hf

from tests.export.helpers import assert_read_as, assert_serves, export_error, open_checkpoint
from tests.support.checkpoints import seeded, train_spiece
from tests.support.reference import assert_close
from tests.support.serving import encode, in_process

DATA = Path(__file__).with_name("data")
FILE = DATA / "t5encoder.gguf"
SIZES = {"vocab_size": 384, "d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 64, "num_layers": 2}
Type = gguf.GGMLQuantizationType


def their_names(model):
    """transformers' name of each weight -> llama.cpp's, by the gguf package's own table."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5, model.config.num_layers)
    return {name: table.get_name(name, try_suffixes=[".weight"]) for name, _ in model.named_parameters()}


def write_gguf(path, model, kind, architecture="t5", names=None, extra_tensors=None):
    """Under llama.cpp's names by default, and with no tokenizer. The model is left with the dequantized weights."""
    writer = gguf.GGUFWriter(path, architecture or "")
    for name, their_name in (names or their_names(model)).items():
        weight = model.get_parameter(name)
        stored_kind = kind if weight.shape[-1] % 32 == 0 else Type.F32  # stable-diffusion.cpp quantizes norms too
        stored = gguf.quantize(weight.numpy().copy(), stored_kind)
        writer.add_tensor(their_name, stored, raw_dtype=stored_kind)
        weight.copy_(torch.tensor(gguf.dequantize(stored, stored_kind)))
    for name, values in (extra_tensors or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_file_from_llama_cpp_matches_transformers_and_llama_cpp(bundle_of):
    sizes = SIZES | {"vocab_size": 176, "d_model": 64, "d_ff": 32}
    model = seeded(hf.T5EncoderModel, hf.T5Config(**sizes, feed_forward_proj="gated-gelu"))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(FILE).tensors}
    for name, their_name in their_names(model).items():
        tensor = stored[their_name]
        model.get_parameter(name).copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    assert_serves(bundle_of(FILE), model)

    with in_process(bundle_of(FILE)) as client:
        [result] = encode(client, text="the river council", pooling="mean")
    assert result["tokens"] == ["▁the", "▁river", "▁council", "</s>"]
    [theirs] = json.loads((DATA / "t5encoder.mean.json").read_text())
    assert_close(result["embedding"], np.float32(theirs), 0.05)  # llama.cpp rounds each layer's inputs to 8 bits


def test_the_files_tokenizer_has_t5s_sentinels():
    tokenizer = open_checkpoint(FILE).tokenizer
    assert tokenizer("<extra_id_0><extra_id_99>").input_ids == [len(tokenizer) - 1, len(tokenizer) - 100, 1]


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1, Type.Q4_0], ids=lambda t: t.name)
def test_each_type_with_a_decoder(tiny_checkpoint, tmp_path, kind):
    model = seeded(hf.T5ForConditionalGeneration, hf.T5Config(**SIZES, decoder_start_token_id=0))
    file = write_gguf(tmp_path / "t5.gguf", model, kind)
    assert_read_as(open_checkpoint(file, tokenizer=tiny_checkpoint, decoder=True), model)


def test_a_umt5_is_told_by_its_bias_tables(tiny_checkpoint, tmp_path):
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**SIZES))
    file = write_gguf(tmp_path / "umt5.gguf", model, Type.Q8_0, "t5encoder")
    assert_read_as(open_checkpoint(file, tokenizer=tiny_checkpoint), model)
    assert "--tokenizer" in export_error(file)


@pytest.mark.parametrize(
    ("architecture", "prefix"), [(None, ""), (None, "text_encoders.t5xxl.transformer."), ("pig", "")]
)
def test_transformers_names_under_any_architecture(tmp_path, architecture, prefix):
    model = seeded(hf.UMT5EncoderModel, hf.UMT5Config(**SIZES))
    names = {name: prefix + name for name, _ in model.named_parameters()}
    train_spiece(tmp_path / "pieces")
    spiece = np.fromfile(tmp_path / "pieces/spiece.model", np.uint8).astype(np.float32)  # GGUF has no type for bytes
    file = write_gguf(tmp_path / "umt5.gguf", model, Type.Q8_0, architecture, names, {"spiece_model": spiece})

    checkpoint = open_checkpoint(file)
    assert_read_as(checkpoint, model)
    assert checkpoint.tokenizer.tokenize("the river") == ["▁the", "▁river"]


def test_what_cannot_be_read_is_refused(tiny_checkpoint, tmp_path):
    model = seeded(hf.T5EncoderModel, hf.T5Config(**SIZES))
    llama = write_gguf(tmp_path / "llama.gguf", model, Type.F16, "llama", {"shared.weight": "blk.0.attn_q.weight"})
    assert "is not a T5 encoder" in export_error(llama, tokenizer=tiny_checkpoint)
    assert "Leave out --decoder" in export_error(FILE, decoder=True)
    for size in (0, 1000, FILE.stat().st_size - 1000):
        (tmp_path / "cut.gguf").write_bytes(FILE.read_bytes()[:size])
        assert "cut short" in export_error(tmp_path / "cut.gguf")
