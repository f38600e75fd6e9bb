"""Custom nodes for test_comfyui.py. They run inside ComfyUI."""

import json
import os
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import comfy.model_patcher
import comfy.sd
import comfy.utils
import folder_paths
import safetensors.torch
import torch
from comfy.supported_models_base import ClipTarget
from comfy.text_encoders import hydit, llama, qwen_vl

SHRUNK = ("num_layers", "d_ff", "d_kv", "num_heads", "vocab_size")
ENCODER_NAMES = ("t5xxl", "umt5xxl", "pile_t5xl", "t5base", "mt5xl", "")  # ACE's and Hunyuan's ByT5 have none


def shrink_other_encoders():
    """Hunyuan's Qwen and BERT get the sizes of the test's files."""
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    llama.Qwen25_7BVLI_Config = partial(llama.Qwen25_7BVLI_Config, **sizes, num_hidden_layers=4)
    qwen_vl.Qwen2VLVisionTransformer = torch.nn.Identity
    bert = hydit.BertModel
    hydit.BertModel = lambda config, *others: bert(config | {"num_hidden_layers": 1}, *others)


def force_dynamic_vram():
    """What main.py does on an NVIDIA GPU. The pinned buffers need CUDA, so they are mocked."""
    import comfy_aimdo.host_buffer

    dynamic = comfy.model_patcher.ModelPatcherDynamic
    dynamic.__new__ = lambda cls, *_, **__: object.__new__(cls)  # ComfyUI would give a CPU the other patcher
    comfy_aimdo.host_buffer.HostBuffer = lambda *_: MagicMock(size=0)
    comfy.model_patcher.CoreModelPatcher = dynamic
    comfy.memory_management.aimdo_enabled = True
    comfy.utils.load_safetensors = lambda path: (safetensors.torch.load_file(path), None)


shrink_other_encoders()
if os.environ["DYNAMIC_VRAM"] == "on":
    force_dynamic_vram()


class OwnLoader:
    """What ComfyUI's loader nodes do, for a T5 with fewer and thinner layers than ComfyUI expects."""

    RETURN_TYPES = ("CLIP",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("checkpoint", "full_config", "type", "clip_name"), ("STRING",))}

    def run(self, checkpoint, full_config, type, clip_name):
        checkpoint = Path(checkpoint)
        t5 = comfy.utils.load_torch_file(str(checkpoint / "model.safetensors"))
        full = json.loads(Path(full_config).read_text())
        last = f"encoder.block.{full['num_layers'] - 1}.layer.1.DenseReluDense"  # ComfyUI tells the size by this
        name = f"{last}.wi_1.weight" if full["is_gated_act"] else f"{last}.wi.weight"
        t5[name] = torch.empty(full["d_ff"], full["d_model"], device="meta")
        if (checkpoint / "spiece.model").exists():
            t5["spiece_model"] = torch.tensor(list((checkpoint / "spiece.model").read_bytes()), dtype=torch.uint8)
        clips = []
        if clip_name != "none":
            clips.append(comfy.utils.load_torch_file(folder_paths.get_full_path("text_encoders", clip_name)))

        config = json.loads((checkpoint / "config.json").read_text())
        sizes = {size: config[size] for size in SHRUNK}
        options = {f"{name}_model_config": sizes for name in ENCODER_NAMES}
        embeddings = folder_paths.get_folder_paths("embeddings")
        if type == "hunyuan_dit":  # as the checkpoint loader does
            target = ClipTarget(hydit.HyditTokenizer, hydit.HyditModel)
            tokenizers = {"mt5xl.spiece_model": t5["spiece_model"]}
            options["initial_device"] = torch.device("cpu", 0)  # not the load device, so that it waits for its weights
            clip = comfy.sd.CLIP(target, embeddings, tokenizer_data=tokenizers, model_options=options)
            clip.load_sd(clips[0])
            clip.load_sd(t5)
            return (clip,)
        clip_type = getattr(comfy.sd.CLIPType, type.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
        return (comfy.sd.load_text_encoder_state_dicts([*clips, t5], embeddings, clip_type, options),)


class ClipLora:
    """LoraLoader and LoraLoaderBypass, which would also need a diffusion model."""

    RETURN_TYPES = ("CLIP",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {
            "required": {"clip": ("CLIP",), "lora_name": ("STRING",), "strength": ("FLOAT",), "bypass": ("BOOLEAN",)}
        }

    def run(self, clip, lora_name, strength, bypass):
        lora = comfy.utils.load_torch_file(folder_paths.get_full_path("loras", lora_name))
        load = comfy.sd.load_bypass_lora_for_models if bypass else comfy.sd.load_lora_for_models
        return load(None, clip, lora, 0, strength)[1:]


class SaveTensors:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"conditioning": ("CONDITIONING",), "path": ("STRING",)}}

    def run(self, conditioning, path):
        [[encoding, extras]] = conditioning
        tensors = {name: value for name, value in extras.items() if torch.is_tensor(value)} | {"encoding": encoding}
        safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
        return ()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (OwnLoader, ClipLora, SaveTensors)}
