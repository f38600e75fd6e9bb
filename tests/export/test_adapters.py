"""LoRAs that PEFT saved, against PEFT's own merge."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from tests.export.helpers import assert_read_as, assert_serves, edit_json, export_error, open_checkpoint
from tests.support.checkpoints import GATED, save_cross_encoder, save_t5
from tests.support.serving import in_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_adapter(folder, base, model_class=hf.T5ForConditionalGeneration, **settings):
    return train_adapter(folder, model_class.from_pretrained(base), **settings)


def train_adapter(folder, base, **settings):
    """Returns the merged model. Everything that PEFT would train is moved off its initial value."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q", "v", "wo"]} | settings)
    model = peft.get_peft_model(base, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval().requires_grad_(False)


def test_a_named_adapter_is_merged_and_shown(bundle_of, tiny_checkpoint, tmp_path):
    merged = save_adapter(tmp_path / "my-lora", tiny_checkpoint)
    bundle = bundle_of(tiny_checkpoint, adapter=str(tmp_path / "my-lora"))
    assert_serves(bundle, merged.encoder)
    with in_process(bundle) as client:
        assert client.get("/info").json()["adapter"] == "my-lora"


def test_an_adapter_as_model_or_beside_the_weights_is_merged_once(tiny_checkpoint, tmp_path):
    merged = save_adapter(tmp_path / "alone", tiny_checkpoint)
    assert_read_as(open_checkpoint(tmp_path / "alone", decoder=True), merged)

    both = shutil.copytree(tiny_checkpoint, tmp_path / "both")
    shutil.copytree(tmp_path / "alone", both, dirs_exist_ok=True)
    assert_read_as(open_checkpoint(both), merged)
    assert_read_as(open_checkpoint(both, adapter=both), merged)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"use_dora": True},
        {"rank_pattern": {"v": 2}, "alpha_pattern": {"block.1.layer.0.SelfAttention.q": 20}},
        {"target_modules": "all-linear"},
        {"target_modules": ["q", "relative_attention_bias"]},
        {"target_modules": ["q", "embed_tokens"]},
        {"target_modules": ["q", "shared"]},
        {"layers_to_transform": [1]},
        {"modules_to_save": ["final_layer_norm"]},
    ],
    ids=str,
)
def test_pefts_settings(tiny_checkpoint, tmp_path, settings):
    merged = save_adapter(tmp_path, tiny_checkpoint, hf.T5EncoderModel, **settings)
    assert_read_as(open_checkpoint(tiny_checkpoint, adapter=tmp_path), merged)


def test_the_strength_scales_all_that_an_adapter_changes(tiny_checkpoint, tmp_path):
    merged = save_adapter(tmp_path, tiny_checkpoint, hf.T5EncoderModel, modules_to_save=["final_layer_norm"])
    model = hf.T5EncoderModel.from_pretrained(tiny_checkpoint).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight += 0.25 * (merged.get_parameter(name) - weight)
    assert_read_as(open_checkpoint(tiny_checkpoint, adapter=tmp_path, adapter_strength=0.25), model)
    assert_read_as(open_checkpoint(tmp_path, adapter_strength=0.25), model)
    assert "needs a LoRA" in export_error(tiny_checkpoint, adapter_strength=0.25)


def held_in(**modules):
    """A user's own class around a model."""
    return torch.nn.ModuleDict(modules)


@pytest.mark.parametrize(
    "level",
    [
        lambda model: model.encoder,
        lambda model: held_in(t5=model),
        lambda model: held_in(towers=held_in(text=model.encoder)),
    ],
    ids=["the encoder's stack", "a class around the model", "two classes around the stack"],
)
def test_an_adapter_from_another_level_of_the_model(tiny_checkpoint, tmp_path, level):
    model = hf.T5EncoderModel.from_pretrained(tiny_checkpoint)
    settings = {"alpha_pattern": {"v": 20}, "modules_to_save": ["final_layer_norm"]}
    train_adapter(tmp_path, level(model), **settings)  # PEFT merges in place
    assert_read_as(open_checkpoint(tiny_checkpoint, adapter=tmp_path), model.requires_grad_(False))


def test_a_stacks_adapter_for_another_model_is_refused(tiny_checkpoint, tmp_path):
    deeper = hf.T5EncoderModel.from_pretrained(save_t5(tmp_path / "other", **GATED | {"num_layers": 3}))
    train_adapter(tmp_path / "lora", deeper.encoder)
    assert "does not fit this model" in export_error(tiny_checkpoint, adapter=tmp_path / "lora")


def test_an_adapter_can_replace_a_cross_encoders_head(tmp_path):
    base = save_cross_encoder(tmp_path / "base")
    settings = {"target_modules": ["query", "dense"], "task_type": "SEQ_CLS", "bias": "all"}
    merged = save_adapter(tmp_path / "lora", base, hf.BertForSequenceClassification, **settings)
    checkpoint = open_checkpoint(tmp_path / "lora")
    assert checkpoint.classifier is not None
    for name, weight in merged.named_parameters():
        torch.testing.assert_close(checkpoint.tensors[name.removeprefix("bert.")].read(), weight)


@pytest.mark.parametrize("sizes", [{"d_model": 16}, {"num_layers": 1}, {"num_layers": 3}], ids=str)
def test_an_adapter_for_another_model_is_refused(tiny_checkpoint, tmp_path, sizes):
    save_adapter(tmp_path / "lora", save_t5(tmp_path / "other", **GATED | sizes))
    assert "does not fit this model" in export_error(tiny_checkpoint, adapter=tmp_path / "lora")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"a_later_setting": True}, "a_later_setting"),
        ({"base_model_name_or_path": None}, "--adapter"),
        ({"base_model_name_or_path": "/no/such/folder"}, "needs its base model"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tiny_checkpoint, tmp_path, entries, cause):
    save_adapter(tmp_path, tiny_checkpoint)
    edit_json(tmp_path / "adapter_config.json", **entries)
    assert cause in export_error(tmp_path)


def test_an_adapter_in_a_bin_file(tiny_checkpoint, tmp_path):
    merged = save_adapter(tmp_path, tiny_checkpoint)
    saved = tmp_path / "adapter_model.safetensors"
    torch.save(safetensors.torch.load(saved.read_bytes()), saved.with_suffix(".bin"))
    saved.unlink()
    assert_read_as(open_checkpoint(tmp_path), merged)


@pytest.mark.parametrize(("dropped", "cause"), [("lora_B", "no matching lora_A and lora_B"), ("lora_", "no LoRA")])
def test_an_adapter_that_lacks_tensors_is_refused(tiny_checkpoint, tmp_path, dropped, cause):
    save_adapter(tmp_path, tiny_checkpoint)
    saved = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.torch.load(saved.read_bytes())
    safetensors.torch.save_file({name: tensor for name, tensor in tensors.items() if dropped not in name}, saved)
    assert cause in export_error(tmp_path)


def test_a_folder_that_is_no_adapter_and_an_adapter_without_its_folder_are_refused(tiny_checkpoint, tmp_path):
    assert "not a PEFT adapter" in export_error(tiny_checkpoint, adapter=tiny_checkpoint)
    save_adapter(tmp_path, tiny_checkpoint)
    assert "Give --adapter their folder" in export_error(
        tiny_checkpoint, adapter=tmp_path / "adapter_model.safetensors"
    )
