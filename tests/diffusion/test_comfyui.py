"""The custom node beside ComfyUI's own encoders, in workflows that a real ComfyUI runs.

COMFYUI names a checkout. COMFYUI_PYTHON names the Python that has its requirements and the node's, if it is another.
The T5s have ComfyUI's own configs and tokenizers, at their full width, with two thin layers of seeded weights.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.diffusion.comfyui_mocks import has_ended
from tests.support.checkpoints import seeded, train_spiece
from tests.support.serving import T5SERVE, free_port, live, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("COMFYUI" not in os.environ, reason="COMFYUI names no checkout of ComfyUI"),
]

CHECKOUT = Path(os.environ.get("COMFYUI", "")).absolute()
ENCODERS = CHECKOUT / "comfy/text_encoders"
KEY = "the key"
PROMPT = 'A (Cat:1.4) sat by the ((river)), in  winter \\(1887\\) [and a 灯台]\n(fog:0.6) "an (Inn:1.4)" '
T5_XXL, UMT5_XXL, BYT5 = "t5_config_xxl.json", "umt5_config_xxl.json", "byt5_config_small_glyph.json"
# By type: ComfyUI's config for its T5, and the node's other inputs.
TYPES = {
    "flux": (T5_XXL, {"clip_name1": "clip_l.safetensors"}),
    "sd3": (T5_XXL, {"clip_name1": "clip_l.safetensors"}),
    "chroma": (T5_XXL, {}),
    "pixart": (T5_XXL, {}),
    "ltxv": (T5_XXL, {}),
    "mochi": (T5_XXL, {}),
    "cogvideox": (T5_XXL, {}),
    "hidream": (T5_XXL, {}),
    "wan": (UMT5_XXL, {"tokenizer": "spiece.model"}),
    "ace": ("umt5_config_base.json", {"tokenizer": "umt5.safetensors"}),
    "cosmos": ("t5_old_config_xxl.json", {}),
    "auraflow": ("t5_pile_config_xl.json", {}),
    "stable_audio": ("t5_config_base.json", {}),
    "hunyuan_dit": ("mt5_config_xl.json", {"clip_name1": "bert.safetensors", "tokenizer": "all_in_one.safetensors"}),
    "hunyuan_image": (BYT5, {"clip_name1": "qwen.safetensors"}),
    "hunyuan_video_15": (BYT5, {"clip_name1": "qwen.safetensors"}),
}


class NodeError(Exception):
    pass


def node(class_type, **inputs):
    """An input may be another node."""
    return {"class_type": class_type, "inputs": inputs}


def add_to(workflow, last):
    """Adds a node and those that it needs, and returns a link to it."""
    inputs = {name: add_to(workflow, v) if isinstance(v, dict) else v for name, v in last["inputs"].items()}
    id_ = str(len(workflow))
    workflow[id_] = last | {"inputs": inputs}
    return [id_, 0]


def need(name, what):
    """Skips a test on a version of ComfyUI whose comfy/sd.py lacks a name."""
    if name not in (CHECKOUT / "comfy/sd.py").read_text():
        pytest.skip(f"this ComfyUI has no {what}")


def write_models(models):
    for kind in ("text_encoders", "loras", "embeddings"):
        (models / kind).mkdir(parents=True)
    train_spiece(models / "text_encoders", vocab_size=320, byte_fallback=True, bos_id=2, unk_id=3)
    spiece = torch.tensor(list((models / "text_encoders/spiece.model").read_bytes()), dtype=torch.uint8)
    t5_weight = {"encoder.block.0.layer.0.SelfAttention.k.weight": torch.zeros(1)}
    save_file({"spiece_model": spiece} | t5_weight, models / "text_encoders/umt5.safetensors")
    save_file({"text_encoders.mt5xl.spiece_model": spiece}, models / "text_encoders/all_in_one.safetensors")

    bert_config = transformers.BertConfig.from_json_file(ENCODERS / "hydit_clip.json")
    bert_config.num_hidden_layers = 1
    bert = seeded(transformers.BertModel, bert_config)
    save_file(bert.state_dict(prefix="bert."), models / "text_encoders/bert.safetensors")
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    qwen = seeded(transformers.Qwen2Model, transformers.Qwen2Config(**sizes, num_hidden_layers=4, vocab_size=152064))
    save_file(qwen.state_dict(prefix="model."), models / "text_encoders/qwen.safetensors")

    clip_config = transformers.CLIPTextConfig.from_json_file(CHECKOUT / "comfy/sd1_clip_config.json")
    clip_l = seeded(transformers.CLIPTextModelWithProjection, clip_config).half()
    save_file(clip_l.state_dict(), models / "text_encoders/clip_l.safetensors")

    def lora_of(name, rows, columns):
        return {f"{name}.lora_up.weight": torch.randn(rows, 1), f"{name}.lora_down.weight": torch.randn(1, columns)}

    for_clip = lora_of("lora_te1_text_model_encoder_layers_0_mlp_fc1", 3072, 768)
    for_t5 = lora_of("lora_te3_encoder_block_0_layer_0_SelfAttention_v", 16, 4096)
    save_file(for_clip, models / "loras/clip.safetensors")
    save_file(for_clip | for_t5, models / "loras/both.safetensors")
    save_file({"clip_l": torch.randn(2, 768)}, models / "embeddings/for_clip.safetensors")
    save_file({"clip_l": torch.randn(2, 768), "t5xxl": torch.randn(2, 4096)}, models / "embeddings/for_t5.safetensors")


@pytest.fixture(scope="module")
def base(request, tmp_path_factory):
    """ComfyUI's folder of models and custom nodes."""
    base = tmp_path_factory.mktemp("comfyui")
    write_models(base / "models")
    pack = request.config.rootpath / "comfyui/pack.py"
    subprocess.run([sys.executable, pack, base / "custom_nodes/t5serve"], check=True)
    (base / "custom_nodes/probes.py").symlink_to(Path(__file__).with_name("comfyui_probes.py"))
    yield base
    shutil.rmtree(base)


@pytest.fixture(scope="module")
def checkpoint_of(base):
    @cache
    def checkpoint_of(config_name):
        folder = base / Path(config_name).stem
        settings = json.loads((ENCODERS / config_name).read_text())
        settings |= {"num_layers": 2, "d_ff": 32, "d_kv": 8, "num_heads": 2}
        if config_name.startswith(("umt5", "mt5")):
            folder.mkdir()
            shutil.copy(base / "models/text_encoders/spiece.model", folder)
            settings["vocab_size"] = 384
        elif "pile" in config_name:
            options = {"pad_token": "<s>", "add_bos_token": False, "add_eos_token": True}
            transformers.LlamaTokenizer.from_pretrained(ENCODERS / "t5_pile_tokenizer", **options).save_pretrained(
                folder
            )
        else:
            shutil.copytree(ENCODERS / ("byt5_tokenizer" if config_name == BYT5 else "t5_tokenizer"), folder)
        model_class = getattr(transformers, f"{settings['model_type'].upper()}EncoderModel")
        seeded(model_class, model_class.config_class.from_dict(settings)).save_pretrained(folder)
        return folder

    return checkpoint_of


@pytest.fixture(scope="module")
def remote(checkpoint_of, bundle_of):
    """Our node for a type, with a server for it."""
    with ExitStack() as stack:

        @cache
        def url_of(config_name):
            return stack.enter_context(live(bundle_of(checkpoint_of(config_name)), "--api-key", KEY)).url

        def remote(type, served=None, **inputs):
            config_name, others = TYPES[type]
            return node("T5ServeLoader", url=url_of(served or config_name), type=type, **others | inputs)

        yield remote


@pytest.fixture(scope="module")
def own(checkpoint_of):
    def own(type):
        config_name, others = TYPES[type]
        files = {"checkpoint": str(checkpoint_of(config_name)), "full_config": str(ENCODERS / config_name)}
        return node("OwnLoader", type=type, clip_name=others.get("clip_name1", "none"), **files)

    return own


@pytest.fixture(scope="module", params=["off", "on"], ids="DynamicVRAM {}".format)
def dynamic_vram(request):
    if request.param == "on":
        need("CoreModelPatcher", "DynamicVRAM")
    return request.param


@pytest.fixture(scope="module")
def run(base, dynamic_vram):
    """Has ComfyUI run the workflow that ends in a node."""
    port = free_port()
    command = [os.environ.get("COMFYUI_PYTHON", sys.executable), CHECKOUT / "main.py", "--base-directory", base]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--database-url", "sqlite:///:memory:"]
    command += ["--cpu", "--fp32-text-enc", "--disable-api-nodes"]
    variables = os.environ | {"T5SERVE_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "DYNAMIC_VRAM": dynamic_vram}
    variables |= {"COMFYUI_T5SERVE_COMMAND": shlex.join(T5SERVE), "T5SERVE_CACHE_DIR": str(base / "cache")}
    with (
        subprocess.Popen(command, env=variables) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as comfyui,
    ):

        def is_ready():
            assert process.poll() is None
            with suppress(httpx.ConnectError):
                return comfyui.get("/object_info/T5ServeLoader").json()

        def run(last):
            workflow = {}
            add_to(workflow, last)
            queued = comfyui.post("/prompt", json={"prompt": workflow})
            assert queued.status_code == 200, queued.text
            history = f"/history/{queued.json()['prompt_id']}"
            [outcome] = wait_until(lambda: comfyui.get(history).json(), seconds=600).values()
            for event, details in outcome["status"]["messages"]:
                if event == "execution_error":
                    raise NodeError(details["exception_message"])

        try:
            wait_until(is_ready, seconds=300)
            yield run
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        wait_until(lambda: all(map(has_ended, children)))


@pytest.fixture
def encode(run, tmp_path):
    """The tensors of the conditioning that a CLIP gives a prompt."""

    def encode(clip, text=PROMPT):
        path = tmp_path / f"{uuid.uuid4()}.safetensors"
        run(node("SaveTensors", conditioning=node("CLIPTextEncode", clip=clip, text=text), path=str(path)))
        return load_file(path)

    return encode


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("type", TYPES)
def test_the_conditioning_is_comfyuis_own(encode, remote, own, type):
    if type in ("cogvideox", "hunyuan_video_15"):
        need(type.upper(), type)
    prompts = [PROMPT, PROMPT.replace("1.4", "1.0"), "", "the winter harvest " * 100]
    expected = [encode(own(type), prompt) for prompt in prompts]
    if "hunyuan" not in type:  # their first encoder is not the T5
        assert (expected[0]["encoding"] - expected[1]["encoding"]).abs().max() > 0.1, "the prompt's weights do nothing"
    else:
        assert expected[0].keys() & {"conditioning_mt5xl", "conditioning_byt5small"}
    assert_same([encode(remote(type), prompt) for prompt in prompts], expected)


@pytest.fixture
def local(base, checkpoint_of):
    """Our node for a type, with a T5's file as ComfyUI's users have it: alone, but for umT5's tokenizer inside."""

    def local(type, file_of=None, **inputs):
        config_name, others = TYPES[file_of or type]
        checkpoint = checkpoint_of(config_name)
        file = base / f"models/text_encoders/{checkpoint.name}.safetensors"
        if not file.exists():
            tensors = load_file(checkpoint / "model.safetensors")
            if (checkpoint / "spiece.model").exists():
                spiece = list((checkpoint / "spiece.model").read_bytes())
                tensors["spiece_model"] = torch.tensor(spiece, dtype=torch.uint8)
            save_file(tensors, file)
        clip_name = others.get("clip_name1", "none")
        return node("T5ServeLoader", url="", type=type, t5_name=file.name, clip_name1=clip_name, **inputs)

    return local


@pytest.mark.parametrize("type", ["flux", "wan", "auraflow", "hunyuan_dit", "hunyuan_image"])
def test_t5_name_needs_no_server(encode, local, own, type):
    """One type for each kind of tokenizer."""
    assert_same(encode(local(type, precision="fp32")), encode(own(type)))


def test_t5_name_runs_in_int8_and_refuses_another_types_file(encode, local, own):
    ours, theirs = encode(local("wan"))["encoding"], encode(own("wan"))["encoding"]
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.05
    with pytest.raises(NodeError, match="is a t5, and this type needs a umt5"):
        encode(local("wan", file_of="mochi", tokenizer="spiece.model", precision="fp32"))


def test_a_restart_with_another_model_encodes_again(encode, checkpoint_of, bundle_of):
    port = free_port()
    clip = node("T5ServeLoader", url=f"127.0.0.1:{port}", type="stable_audio")
    encodings = []
    for precision in ("fp32", "int8"):
        with live(bundle_of(checkpoint_of("t5_config_base.json"), precision=precision), "--port", port):
            encodings.append(encode(clip)["encoding"])
    assert not torch.equal(*encodings)
    assert torch.equal(encode(clip)["encoding"], encodings[1]), "with the server down, ComfyUI's cache still serves"


@pytest.mark.parametrize("bypass", [False, True])
def test_a_lora_applies_to_clip_and_is_refused_for_t5(encode, remote, own, bypass, dynamic_vram):
    def with_lora(clip, name, strength=1.0):
        return node("ClipLora", clip=clip, lora_name=f"{name}.safetensors", strength=strength, bypass=bypass)

    if bypass:
        need("load_bypass_lora_for_models", "bypass loader")
    plain, adapted = encode(own("flux")), encode(with_lora(own("flux"), "clip"))
    if bypass or dynamic_vram == "off":  # DynamicVRAM patches a weight on its way to the GPU, so never on a CPU
        assert (plain["pooled_output"] - adapted["pooled_output"]).abs().max() > 0.1
    assert_same(encode(with_lora(remote("flux"), "clip")), adapted)
    assert_same(encode(with_lora(remote("flux"), "both", strength=0.0)), plain)
    with pytest.raises(NodeError, match=r"changes the T5.*--adapter"):
        encode(with_lora(remote("flux"), "both"))
    assert_same(encode(remote("flux"), PROMPT + " "), encode(own("flux"), PROMPT + " "))
    assert_same(encode(with_lora(remote("flux", skip_t5_loras=True), "both")), adapted)


def test_a_hook_is_refused_only_for_t5(encode, remote):
    def with_hook(name):
        hooks = node("CreateHookLora", lora_name=f"{name}.safetensors", strength_model=1.0, strength_clip=1.0)
        return node("SetClipHooks", clip=remote("flux"), hooks=hooks, apply_to_conds=True, schedule_clip=False)

    assert_same(encode(with_hook("clip"))["encoding"], encode(remote("flux"))["encoding"])
    with pytest.raises(NodeError, match=r"changes the T5.*--adapter"):
        encode(with_hook("both"))


def test_an_embedding_applies_to_clip_and_is_refused_for_t5(encode, remote, own):
    assert_same(encode(remote("flux"), "a embedding:for_clip cat"), encode(own("flux"), "a embedding:for_clip cat"))
    with pytest.raises(NodeError, match="takes only tokens"):
        encode(remote("flux"), "a embedding:for_t5 cat")


def test_t5_stops_at_no_earlier_layer(encode, remote, own):
    def stopped(clip, layer):
        return node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=layer)

    assert_same(encode(stopped(remote("mochi"), -1)), encode(stopped(own("mochi"), -1)))
    with pytest.raises(NodeError, match="stops at layer -2"):
        encode(stopped(remote("mochi"), -2))


@pytest.mark.parametrize(
    ("type", "inputs", "cause"),
    [
        ("mochi", {"served": "t5_config_base.json"}, "are 768 wide, and the pipeline needs 4096"),
        ("wan", {"served": T5_XXL}, "another vocabulary"),
        ("wan", {"tokenizer": "none"}, "needs its T5's tokenizer"),
        ("wan", {"tokenizer": "clip_l.safetensors"}, "needs its T5's tokenizer"),
        ("flux", {"clip_name1": "none"}, "takes 1 of the clip_name files"),
        ("flux", {"clip_name1": "umt5.safetensors"}, "is a T5"),
    ],
)
def test_what_does_not_fit_is_refused(encode, remote, type, inputs, cause):
    with pytest.raises(NodeError, match=cause):
        encode(remote(type, **inputs))


def test_the_clip_cannot_be_saved(run, remote):
    with pytest.raises(NodeError, match="cannot be saved"):
        run(node("CLIPSave", clip=remote("mochi"), filename_prefix="saved"))
