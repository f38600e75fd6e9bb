"""`TextEncoder` inside unchanged diffusers pipelines, beside transformers' encoder."""

import re
import shutil
from contextlib import ExitStack
from functools import cache

import accelerate
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline, MochiPipeline
from PIL import Image
from safetensors.torch import load_file

from t5serve import Client, Error, Model, TextEncoder
from t5serve_export.graph import pad_basis
from tests.diffusion.pipelines import PIPELINES, save_flux
from tests.support.checkpoints import SIZES, prose, save_byt5, save_t5
from tests.support.reference import assert_close
from tests.support.sockets import threaded

# PixArt lower-cases a prompt, and Wan unescapes it. The last is cut to the pipeline's length.
PROMPTS = ["Hello  world, the Cat &amp; the river ", "the winter harvest " * 200]
NEGATIVE_PROMPTS = ["", "a railway engine"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: PIPELINES[name].save(tmp_path_factory.mktemp("pipelines") / name))


@pytest.fixture(scope="module")
def t5_of(folder_of, bundle_of):
    """A pipeline's own T5, behind a `Client` or a `Model`."""
    with ExitStack() as stack:

        @cache
        def t5_of(name, way=Model):
            bundle = bundle_of(folder_of(name), subfolder=PIPELINES[name].t5_component)
            source = bundle if way is Model else stack.enter_context(threaded(bundle)).url
            return stack.enter_context(way(source))

        yield t5_of


@pytest.fixture(scope="module")
def load(folder_of):
    def load(name, encoder=None, **options):
        if encoder is not None:
            options[PIPELINES[name].t5_component] = encoder
        return DiffusionPipeline.from_pretrained(folder_of(name), **options)

    return load


@pytest.fixture(scope="module")
def expected_of(load):
    return cache(lambda name: draw(name, load(name)))


def draw(name, pipeline):
    options = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt", "return_dict": False}
    options |= PIPELINES[name].options
    [images] = pipeline(prompt=PROMPTS, negative_prompt=NEGATIVE_PROMPTS, generator=torch.manual_seed(0), **options)
    return images.float()


@pytest.mark.parametrize("way", [Client, Model])
@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_draws_the_same_as_with_its_own_t5(load, t5_of, expected_of, name, way):
    assert_close(draw(name, load(name, TextEncoder(t5_of(name, way)))), expected_of(name), 1e-4)


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.usefixtures("exporter_in_process")
def test_it_draws_the_same_if_every_layer_may_take_a_basis_of_the_pads(
    load, folder_of, expected_of, name, tmp_path, monkeypatch
):
    monkeypatch.setattr(pad_basis, "MIN_RATIO", 0)
    with Model(folder_of(name), subfolder=PIPELINES[name].t5_component, cache_dir=tmp_path) as model:
        assert_close(draw(name, load(name, TextEncoder(model))), expected_of(name), 1e-4)


def test_flux_draws_the_same_with_a_t5_that_is_wide_enough_for_a_basis_of_the_pads(bundle_of, tmp_path):
    sizes = SIZES | {"d_model": 1024, "d_ff": 2816, "num_layers": 1}
    assert pad_basis.layer_benefits(sizes["d_model"], sizes["d_ff"])
    folder = save_flux(tmp_path / "wide", sizes)
    pipeline = DiffusionPipeline.from_pretrained(folder)
    expected = draw("flux", pipeline)
    with Model(bundle_of(folder, subfolder="text_encoder_2")) as model:
        pipeline.text_encoder_2 = TextEncoder(model)
        assert_close(draw("flux", pipeline), expected, 1e-4)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_images_depend_on_t5(load, expected_of, name):
    pipeline = load(name)
    getattr(pipeline, PIPELINES[name].t5_component).encoder.final_layer_norm.weight.data *= 1.1
    assert (draw(name, pipeline) - expected_of(name)).abs().max() > 1e-3


def offload_sequentially(pipeline):
    """What enable_sequential_cpu_offload does. It would name the device "cpu:0", on which accelerate fails."""
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module):
            accelerate.cpu_offload(component, torch.device("cpu"), offload_buffers=bool(component._parameters))


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
        offload_sequentially,
        lambda pipeline: pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
    ],
    ids=["model", "sequential", "group"],
)
def test_a_pipeline_can_be_offloaded(load, t5_of, expected_of, offload):
    pipeline = load("flux", TextEncoder(t5_of("flux")))
    offload(pipeline)
    for _ in range(2):  # the first call moves the hooks
        assert_close(draw("flux", pipeline), expected_of("flux"), 1e-4)


def test_it_follows_its_pipeline_to_a_dtype_and_a_device(load, t5_of):
    encoder = TextEncoder(t5_of("flux"))
    moved = load("flux", encoder).to(torch.bfloat16)
    assert encoder.dtype == torch.bfloat16
    loaded = load("flux", TextEncoder(t5_of("flux"), torch.bfloat16), dtype=torch.bfloat16)
    for pipeline in (moved, loaded):
        assert pipeline.encode_prompt("the cat")[0].dtype == torch.bfloat16

    moved.to("meta")
    assert encoder.device == encoder(torch.tensor([[5, 1]]))[0].device == torch.device("meta")


def test_the_manuals_example(request, folder_of, bundle_of):
    page = (request.config.rootpath / "docs/diffusion.md").read_text()
    program, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    program = program.replace("black-forest-labs/FLUX.1-schnell", str(folder_of("flux"))).replace("=256", "=32")
    found = {}
    with threaded(bundle_of(folder_of("flux"), subfolder="text_encoder_2")) as server:
        exec(program.replace("http://127.0.0.1:8000", server.url), found)
    assert found["image"].size == (32, 32)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")  # on one core
def test_the_manuals_training_loop(request, folder_of, bundle_of, load, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/training.md").read_text()
    [program] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    program = program.replace("black-forest-labs/FLUX.1-schnell", str(folder_of("flux")))
    program = program.replace("size = 512", "size = 32")
    (tmp_path / "photos").mkdir()
    for number in range(6):
        Image.new("RGB", (48, 32), (40 * number, 0, 0)).save(tmp_path / f"photos/{number}.jpg")
        (tmp_path / f"photos/{number}.txt").write_text(f"the cat, a river, {prose(3, number)}\n")
    found = {}
    with threaded(bundle_of(folder_of("flux"), subfolder="text_encoder_2")) as server:
        monkeypatch.chdir(tmp_path)
        exec(program.replace("http://127.0.0.1:8000", server.url), found)

    with torch.no_grad():
        expected, *_ = load("flux").encode_prompt(found["captions"])
    assert_close(found["prompt_embeds"], expected, 2**-6)
    lora = load_file("lora/pytorch_lora_weights.safetensors")
    trained = [weight for name, weight in lora.items() if "lora_B" in name]  # these start as zeros
    assert trained and all(weight.abs().max() > 0 for weight in trained)


def test_a_pipeline_that_is_saved_over_its_folder_keeps_its_t5(folder_of, t5_of, expected_of, tmp_path):
    folder = shutil.copytree(folder_of("flux"), tmp_path / "flux")
    t5_files = {path: path.read_bytes() for path in (folder / "text_encoder_2").iterdir()}
    encoder = TextEncoder(t5_of("flux"))
    DiffusionPipeline.from_pretrained(folder_of("flux"), text_encoder_2=encoder).save_pretrained(folder)
    assert {path: path.read_bytes() for path in (folder / "text_encoder_2").iterdir()} == t5_files

    shutil.rmtree(folder / "text_encoder_2")
    pipeline = DiffusionPipeline.from_pretrained(folder, text_encoder_2=encoder)
    assert_close(draw("flux", pipeline), expected_of("flux"), 1e-4)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_model_of_another_width_is_refused(load, bundle_of, tmp_path, name):
    with Model(bundle_of(save_t5(tmp_path / "narrow", d_model=24))) as narrow:
        pipeline = load(name, TextEncoder(narrow))
        with pytest.raises(Error, match="are 24 wide, and the pipeline needs 32"):
            draw(name, pipeline)


@pytest.mark.parametrize(("name", "served"), [("flux", "wan"), ("sd3", "wan"), ("pixart", "wan"), ("wan", "flux")])
def test_a_model_of_the_same_width_with_another_vocabulary_is_refused(load, t5_of, name, served):
    with pytest.raises(Error, match=r"another vocabulary: its id \d+ is"):
        draw(name, load(name, TextEncoder(t5_of(served, Client))))


def test_byt5s_own_names_for_bytes_are_no_other_vocabulary(load, bundle_of, tmp_path):
    byt5 = save_byt5(tmp_path / "byt5")
    with Model(bundle_of(byt5)) as model:
        pipeline = load("pixart", TextEncoder(model))
        pipeline.tokenizer = transformers.ByT5Tokenizer()
        assert pipeline.encode_prompt("Zoë's 灯台")[0].shape == (1, 300, 32)


def test_a_compiled_encoder_is_still_checked(load, t5_of):
    pipeline = load("flux", TextEncoder(t5_of("wan")))
    pipeline.text_encoder_2 = torch.compile(pipeline.text_encoder_2, backend="eager")
    with pytest.raises(Error, match="another vocabulary"):
        pipeline.encode_prompt(PROMPTS[0])


def test_wan_draws_the_same_with_zeroed_pads(load, t5_of, expected_of):
    assert_close(draw("wan", load("wan", TextEncoder(t5_of("wan"), padding="zeroed"))), expected_of("wan"), 1e-4)


def test_mochi_can_zero_an_empty_prompt(load, t5_of):
    """It sends ids that are all pads, with a mask of zeros."""
    pixart = load("pixart")
    outputs = []
    for encoder in (pixart.text_encoder, TextEncoder(t5_of("pixart"))):
        mochi = MochiPipeline(None, None, encoder, pixart.tokenizer, None, force_zeros_for_empty_prompt=True)
        with torch.no_grad():
            outputs.append(mochi.encode_prompt(PROMPTS[0], negative_prompt="", device="cpu"))
    *_, negative_mask = outputs[0]
    assert not negative_mask.any()
    torch.testing.assert_close(outputs[1], outputs[0], atol=1e-4, rtol=0)


def test_a_textual_inversion_for_the_t5_is_refused_with_the_reason(load, t5_of):
    pipeline = load("flux", TextEncoder(t5_of("flux")))
    vocabulary_size = len(pipeline.tokenizer_2)
    for_t5 = {"tokenizer": pipeline.tokenizer_2, "text_encoder": pipeline.text_encoder_2}
    with pytest.raises(Error, match="cannot take a textual inversion"):
        pipeline.load_textual_inversion({"<style>": torch.ones(32)}, **for_t5)
    assert len(pipeline.tokenizer_2) == vocabulary_size
