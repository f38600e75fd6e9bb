"""A diffusion model's LoRA in one file, under the names of kohya's sd-scripts, ComfyUI and diffusers."""

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from diffusers.loaders import FluxLoraLoaderMixin

from t5serve.bundle.folder import Bundle
from tests.export.helpers import assert_read_as, assert_serves, export_error, open_checkpoint

RANK = 4
KOHYA_QUERY = "lora_te3_encoder_block_0_layer_0_SelfAttention_q"
OTHER_MODELS = {
    "lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight": torch.ones(RANK, 8),
    "lora_unet_double_blocks_0_img_attn_qkv.lora_up.weight": torch.ones(24, RANK),
    "lora_unet_double_blocks_0_img_attn_qkv.alpha": torch.tensor(1.0),
    "lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight": torch.ones(RANK, 8),
    "lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_up.weight": torch.ones(8, RANK),
}


@pytest.fixture
def model(tiny_checkpoint):
    return hf.T5EncoderModel.from_pretrained(tiny_checkpoint).requires_grad_(False)


def kohya_name(module):
    return "lora_te3_" + module.replace(".", "_")


def make_lora(model, name_of=kohya_name, alpha=None, strength=1.0, parts=("lora_down", "lora_up")):
    """The tensors of a LoRA on each linear layer, in fp16. The model is left with the merged weights."""
    torch.manual_seed(1)
    tensors = {}
    for module, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            down = (0.1 * torch.randn(RANK, layer.in_features)).half()
            up = (0.1 * torch.randn(layer.out_features, RANK)).half()
            tensors |= {f"{name_of(module)}.{parts[0]}.weight": down, f"{name_of(module)}.{parts[1]}.weight": up}
            if alpha is not None:
                tensors[f"{name_of(module)}.alpha"] = torch.tensor(alpha).half()
            layer.weight += strength * (alpha or RANK) / RANK * (up.float() @ down.float())
    return tensors


def save(folder, tensors):
    safetensors.torch.save_file(tensors, folder / "style.safetensors")
    return folder / "style.safetensors"


def test_a_kohya_lora_is_served_and_its_other_parts_are_named(bundle_of, model, tiny_checkpoint, tmp_path, capsys):
    lora = save(tmp_path, make_lora(model, alpha=6.0, strength=0.75) | OTHER_MODELS)
    open_checkpoint(tiny_checkpoint, adapter=lora)
    note = " ".join(capsys.readouterr().err.split())
    assert "changes 14 of the T5's weights. Left out: 3 tensors of lora_unet, 2 tensors of lora_te1." in note

    bundle = bundle_of(tiny_checkpoint, adapter=str(lora), adapter_strength=0.75)
    assert_serves(bundle, model)
    manifest = Bundle.open(bundle).manifest
    assert (manifest.adapter, manifest.adapter_strength) == ("style.safetensors", 0.75)


@pytest.mark.parametrize(
    ("name_of", "parts"),
    [
        (lambda module: "lora_te2_" + module.replace(".", "_"), ("lora_down", "lora_up")),
        (lambda module: "text_encoders.t5xxl.transformer." + module, ("lora_down", "lora_up")),
        (lambda module: "text_encoder_3." + module, ("lora_A", "lora_B")),
    ],
    ids=["OneTrainer", "ComfyUI", "diffusers"],
)
def test_other_names_with_no_alpha_and_a_negative_strength(model, tiny_checkpoint, tmp_path, name_of, parts):
    lora = save(tmp_path, make_lora(model, name_of, strength=-1.5, parts=parts))
    assert_read_as(open_checkpoint(tiny_checkpoint, adapter=lora, adapter_strength=-1.5), model)


def test_an_extracted_lora_changes_norms_and_a_table_that_is_stored_twice(model, tiny_checkpoint, tmp_path):
    """ComfyUI's t5xxl_fp16.safetensors has both `shared` and `encoder.embed_tokens`."""
    base = tmp_path / "t5xxl_fp16.safetensors"
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, base)
    down, up, diff = torch.randn(RANK, 32), torch.randn(384, RANK), torch.randn(32)
    model.shared.weight += up @ down
    model.encoder.block[1].layer[0].layer_norm.weight += diff
    tensors = {
        "shared.lora_down.weight": down,
        "shared.lora_up.weight": up,
        "encoder.block.1.layer.0.layer_norm.diff": diff,
    }
    lora = save(tmp_path, {f"text_encoders.t5xxl.transformer.{name}": tensor for name, tensor in tensors.items()})
    assert_read_as(open_checkpoint(base, tokenizer=tiny_checkpoint, adapter=lora), model)


@pytest.mark.parametrize("shape", [(24, 1), (1, 32)], ids=["rows", "columns"])
def test_a_dora_scale_is_applied_as_in_comfyui(model, tiny_checkpoint, tmp_path, shape):
    weight = model.encoder.block[0].layer[0].SelfAttention.q.weight
    row_lengths_before = weight.norm(dim=1, keepdim=True)
    dora_scale = torch.rand(shape) + 0.5
    lora = save(tmp_path, make_lora(model, alpha=2.0) | {f"{KOHYA_QUERY}.dora_scale": dora_scale})
    lengths = row_lengths_before if shape == (24, 1) else weight.norm(dim=0, keepdim=True)
    weight *= dora_scale / (lengths + torch.finfo(torch.float32).eps)
    assert_read_as(open_checkpoint(tiny_checkpoint, adapter=lora), model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "alpha_pattern": {"v": 20}}], ids=str)
def test_diffusers_keeps_the_alpha_in_the_files_metadata(model, tiny_checkpoint, tmp_path, settings):
    config = peft.LoraConfig(r=RANK, lora_alpha=6, target_modules=["q", "v"], init_lora_weights=False, **settings)
    trained = peft.get_peft_model(model, config)
    state = peft.get_peft_model_state_dict(trained)
    FluxLoraLoaderMixin.save_lora_weights(
        tmp_path,
        transformer_lora_layers={"proj_out.lora_A.weight": torch.ones(2, 8)},
        transformer_lora_adapter_metadata={"r": 2, "lora_alpha": 100},
        text_encoder_lora_layers={name.removeprefix("base_model.model."): tensor for name, tensor in state.items()},
        text_encoder_lora_adapter_metadata=config.to_dict(),
    )
    checkpoint = open_checkpoint(tiny_checkpoint, adapter=tmp_path / "pytorch_lora_weights.safetensors")
    assert_read_as(checkpoint, trained.merge_and_unload().requires_grad_(False))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "has no T5 part, so leave out --adapter. It holds 3 tensors of lora_unet"),
        ({f"{KOHYA_QUERY}.lokr_w1": (4, 4)}, "such as LoKr"),
        ({f"{KOHYA_QUERY}.lora_up.weight": (24, 4)}, "no matching down and up"),
        ({f"{KOHYA_QUERY}.lora_up.weight": (4096, 4), f"{KOHYA_QUERY}.lora_down.weight": (4, 4096)}, "[4096, 4096]"),
        ({"lora_te3_encoder_block_23_layer_0_layer_norm.diff": (32,)}, "the model has no encoder_block_23"),
        ({f"{KOHYA_QUERY}.diff": (24, 32), f"{KOHYA_QUERY}.diff".replace("te3", "te2"): (24, 32)}, "several T5s"),
    ],
)
def test_a_file_that_cannot_be_merged_whole_is_refused(tiny_checkpoint, tmp_path, tensors, cause):
    lora = save(tmp_path, OTHER_MODELS | {name: torch.ones(shape) for name, shape in tensors.items()})
    assert cause in export_error(tiny_checkpoint, adapter=lora)


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tiny_checkpoint):
    assert "no such file" in export_error(tiny_checkpoint, adapter="loras/stile.safetensors")
