"""The Patching view, against transformers with hooks."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from tests.engine.conftest import save_marian
from tests.explorer.hosting import hosted
from tests.explorer.visitor import PHONE, darkness, is_scrolled_to, number, texts_of
from tests.support import checkpoints
from tests.support.hooks import encoded, hooked
from tests.support.reference import model_of, seq2seq_of, tokenizer_of

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

MAP = "Patches"
PROMPTS = {"clean": "the river was in winter", "corrupted": "the museum was in winter"}
# Their first token is the same, so they part at the decoder's second step.
ANSWERS = {"clean_answer": "the council", "corrupted_answer": "the engine"}
NO_ANSWERS = {"clean_answer": "", "corrupted_answer": ""}
SAVERS = {
    "T5": checkpoints.save_t5,
    "umT5": checkpoints.save_umt5,
    "Marian": save_marian,
    "BERT": checkpoints.save_bert,
}

# Walks the map with the arrow keys, and collects each cell's readout.
READOUTS = """(frame, [rows, columns]) => {
    const press = (key) => frame.dispatchEvent(new KeyboardEvent("keydown", { key }));
    const readouts = [];
    for (let row = 0; row < rows; row++) press("ArrowUp");
    for (let row = 0; row < rows; row++) {
        press("Home");
        for (let column = 0; column < columns; column++) {
            readouts.push(frame.parentNode.querySelector(".readout").textContent);
            press("ArrowRight");
        }
        press("ArrowDown");
    }
    return readouts;
}"""


@pytest.fixture(scope="module")
def models(bundle_of, tmp_path_factory):
    """Each family's checkpoint and bundle."""
    folders = {name: save(tmp_path_factory.mktemp(name)) for name, save in SAVERS.items()}
    return {name: (folder, bundle_of(folder, decoder=name != "BERT")) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def one_by_one(models):
    """A server that takes one patch in a request."""
    with hosted(models["T5"][1], max_inputs=1) as server:
        yield server


def logit_difference(checkpoint, answers):
    model = seq2seq_of(checkpoint)
    clean, corrupted = tokenizer_of(checkpoint)(text_target=list(answers.values())).input_ids
    step = next(step for step, ids in enumerate(zip(clean, corrupted, strict=False)) if ids[0] != ids[1])

    def score(input_ids, edits=()):
        with hooked(model.get_encoder(), edits):
            logits = model(torch.tensor([input_ids]), labels=torch.tensor([clean])).logits[0, step]
        return float(logits[clean[step]] - logits[corrupted[step]])

    return model.get_encoder(), score


def embedding_shift(checkpoint, prompts):
    model = model_of(checkpoint)
    encoder = model if model.config.model_type == "bert" else model.encoder

    def embed(input_ids, edits=()):
        return encoded(encoder, input_ids, edits)["encoding"].mean(0)

    clean, corrupted = map(embed, tokenizer_of(checkpoint)(list(prompts.values())).input_ids)
    return encoder, lambda input_ids, edits=(): embed(input_ids, edits) @ (clean - corrupted)


def restored(checkpoint, site, prompts, answers):
    """[layers][tokens or heads], in percent."""
    has_answers = any(answers.values())
    encoder, score = logit_difference(checkpoint, answers) if has_answers else embedding_shift(checkpoint, prompts)
    clean, corrupted = tokenizer_of(checkpoint)(list(prompts.values())).input_ids
    activations = encoded(encoder, clean)
    by_column = activations["head_outputs"] if site == "head" else activations["hidden_states"][:-1]
    scores = np.zeros(by_column.shape[:2])
    for layer, column in np.ndindex(scores.shape):
        place = {"head": column} if site == "head" else {"positions": [column]}
        scores[layer, column] = score(
            corrupted, [{"site": site, "layer": layer, "set": by_column[layer, column], **place}]
        )
    return 100 * (scores - score(corrupted)) / (score(clean) - score(corrupted))


def assert_map(visitor, expected):
    readouts = visitor.figure(MAP).get_by_role("application").evaluate(READOUTS, expected.shape)
    visitor.settle()
    np.testing.assert_allclose(np.reshape(list(map(number, readouts)), expected.shape), expected, atol=0.02)


def patches_sent(visitor):
    return [body["edits"] for body in visitor.bodies() if "edits" in body]


@pytest.mark.parametrize("name", SAVERS)
def test_every_patch_of_tokens_and_of_heads(visitor, models, name):
    checkpoint, bundle = models[name]
    answers = NO_ANSWERS if name == "BERT" else ANSWERS
    with hosted(bundle) as server:
        visitor.open(server, view="patching", **PROMPTS, **ANSWERS)
        assert visitor.field("Clean answer").is_visible() == (name != "BERT")
        assert_map(visitor, restored(checkpoint, "residual", PROMPTS, answers))
        visitor.choose("heads")
        assert_map(visitor, restored(checkpoint, "head", PROMPTS, answers))


def test_with_no_answers_a_model_with_a_decoder_compares_embeddings(visitor, models, one_by_one):
    visitor.open(one_by_one, view="patching", site="head", **PROMPTS, **NO_ANSWERS)

    assert_map(visitor, restored(models["T5"][0], "head", PROMPTS, NO_ANSWERS))


def test_the_first_example_on_a_real_model(visitor, t5, tmp_path):
    visitor.follow(t5, view="patching")
    corrupted, clean = visitor.arithmetic().values()
    assert corrupted < 0 < clean
    expect(visitor.results.locator(".note")).to_have_count(0)
    expect(visitor.page.locator(".most li").first).to_contain_text(f"(5): {visitor.value(MAP):.1f}%")

    # The prompts differ in one token, so its embedding is the whole difference.
    visitor.follow(t5, view="patching", patch_column=5)
    expect(visitor.readout(MAP)).to_have_text("Layer 0, ▁He/▁She (5): restores 100.00%")
    expect(visitor.page.locator(".pairs .differs")).to_have_text(["▁He▁She"])
    cell = visitor.figure(MAP).locator(".cursor").bounding_box()
    canvas = visitor.figure(MAP).locator("canvas").bounding_box()
    row = darkness(visitor.figure(MAP))[int(cell["y"] - canvas["y"]) + 3]
    assert row[int(cell["x"] - canvas["x"]) + 3] > 500 and row[int(cell["x"] - canvas["x"]) - 3] < 50

    visitor.figure(MAP).get_by_role("application").press("ArrowDown")
    visitor.settle()
    first_name = visitor.save_body(tmp_path)
    visitor.figure(MAP).get_by_role("application").press("PageDown")
    visitor.settle()
    assert first_name not in visitor.page.locator(".curl").inner_text()
    visitor.save_body(tmp_path)
    [result] = visitor.run_curl(tmp_path)["results"]
    er, sie = result["candidate_logprobs"][0]
    assert visitor.value(MAP) == pytest.approx(100 * (er - sie - corrupted) / (clean - corrupted), abs=0.05)

    texts = texts_of(visitor.save(f"Save SVG: {MAP}").path())
    assert {visitor.field(name).input_value() for name in ("Clean prompt", "Corrupted prompt")} < set(texts)
    assert "The logit of ▁Er less that of ▁Sie, at step 0 of the decoder" in texts


def test_answers_that_seem_swapped_are_pointed_out(visitor, t5):
    visitor.follow(t5, view="patching", clean="Yes", corrupted="No", clean_answer="No", corrupted_answer="Yes")
    expect(visitor.results).to_contain_text("Are the answers swapped?")


def test_answers_that_are_left_from_other_prompts_are_pointed_out(visitor, t5):
    task = "translate English to French: "
    [predicted] = t5.client.post("/decode", json={"text": task + "He", "max_new_tokens": 1}).json()["results"]
    visitor.follow(t5, view="patching", clean=task + "He", corrupted=task + "She")
    expect(visitor.results).to_contain_text(f"would say {predicted['target_tokens'][0]}.")


def test_prompts_that_favour_the_same_answer_are_pointed_out_in_the_figure_too(visitor, t5):
    start = "translate English to German: The book is "
    prompts = {"clean": start + "big.", "corrupted": start + "small."}
    visitor.follow(t5, view="patching", clean_answer="Das", corrupted_answer="Der", **prompts)
    corrupted, clean = visitor.arithmetic().values()

    assert 0 < corrupted < clean < corrupted + 0.1
    for shown in visitor.results.inner_text(), "".join(texts_of(visitor.save(f"Save SVG: {MAP}").path())):
        assert "Both prompts favour the same answer, ▁Das" in shown
        assert "The two scores differ by only 0.0" in shown


def test_a_head_opens_in_the_attention_view_and_the_sweep_is_kept(visitor, one_by_one):
    visitor.open(one_by_one, view="patching", site="head", patch_layer=1, patch_column=2, **PROMPTS, **ANSWERS)
    before = visitor.readout(MAP).inner_text()
    visitor.press("Show this head's attention")
    expect(visitor.page.get_by_role("heading", name="Layer 1, head 2")).to_be_visible()
    expect(visitor.field("Text")).to_have_value(PROMPTS["clean"])

    visitor.requests.clear()
    visitor.back()
    expect(visitor.readout(MAP)).to_have_text(before)
    assert patches_sent(visitor) == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"corrupted": "the cat"}, "The clean prompt has 6 tokens, and the corrupted one 3. Reword one"),
        ({"corrupted": PROMPTS["clean"] + " "}, "The model reads both prompts as the same tokens."),
        ({"clean_answer": " "}, "The clean answer is empty. Give both answers, or neither"),
        ({"clean_answer": "the  engine"}, "The model reads both answers as the same tokens."),
    ],
)
def test_what_allows_no_patching_is_explained(visitor, t5, change, problem):
    visitor.follow(t5, view="patching", **PROMPTS | ANSWERS | change)

    expect(visitor.alert).to_contain_text(problem)
    expect(visitor.figure(MAP)).to_be_hidden()
    assert patches_sent(visitor) == []


def test_where_long_prompts_differ_is_said_and_shown_on_a_phone(visitor, models):
    start = "the river was in winter " * 15 + "the "
    visitor.page.set_viewport_size(PHONE)
    with hosted(models["T5"][1]) as server:
        visitor.open(server, view="patching", clean=start + "river", corrupted=start + "museum was", **NO_ANSWERS)
        expect(visitor.alert).to_contain_text("They first differ at token 76: ▁river against ▁museum.")
        expect(visitor.alert).to_be_in_viewport(ratio=1)
        assert is_scrolled_to(visitor.page.locator(".differs").first)

        visitor.type("Corrupted prompt", start + "museum")
        assert "(76) ▁river/▁museum" in texts_of(visitor.save(f"Save SVG: {MAP}").path())


def test_a_difference_that_was_cut_off_is_pointed_out(visitor, restartable, tiny_bundle):
    restartable.serve(tiny_bundle, max_length=4, truncate=True)
    visitor.open(restartable, view="patching", clean="the river was in winter", corrupted="the river was in museum")
    expect(visitor.alert).to_have_text("The prompts differ only in what was cut off at 4 tokens. Shorten them.")
    expect(visitor.notes).to_contain_text("The corrupted prompt was cut to 4 tokens.")

    visitor.type("Corrupted prompt", "the museum was in museum")
    expect(visitor.results).to_contain_text("The prompts also differ in what was cut off")
    visitor.type("Corrupted prompt", "the museum was in winter")
    expect(visitor.results).not_to_contain_text("cut off")


def test_a_sweep_starts_with_an_estimate_and_no_command_and_a_pause_ends_with_it(visitor, one_by_one):
    visitor.open(one_by_one, view="bias", site="head", **PROMPTS, **ANSWERS)
    visitor.page.route("**/decode", lambda route: None if "edits" in route.request.post_data else route.continue_())
    visitor.button("Patching").click()
    expect(visitor.page.get_by_text(re.compile(r"0 of 6 patches, about \d+ s left"))).to_be_visible()
    expect(visitor.page.locator(".curl")).to_be_hidden()

    visitor.press("Pause")
    visitor.page.unroute_all(behavior="ignoreErrors")
    visitor.type("Corrupted prompt", "the winter was in winter")
    expect(visitor.page.get_by_text("6 of 6 patches", exact=True)).to_be_visible()
    expect(visitor.page.locator(".curl")).to_contain_text('"edits"')


@pytest.mark.parametrize("limits", [{"max_inputs": 4}, {"max_body_bytes": 3000}, {"max_response_bytes": 1100}])
def test_a_sweep_keeps_to_the_servers_limits(visitor, models, limits):
    checkpoint, bundle = models["BERT"]
    expected = restored(checkpoint, "residual", PROMPTS, NO_ANSWERS)
    with hosted(bundle, **limits) as server:
        visitor.open(server, view="patching", **PROMPTS)

        assert len(patches_sent(visitor)) > len(expected)
        assert_map(visitor, expected)


def test_a_sweep_shows_its_progress_and_stops_when_it_is_not_wanted(visitor, models, one_by_one):
    def is_held(request):
        return "edits" in (body := request.post_data_json or {}) and body["edits"][0]["layer"] == 1

    def cancels(action):
        with visitor.page.expect_event("requestfailed", is_held):
            action()

    def asks(action):
        with visitor.page.expect_request(is_held):
            action()

    visitor.open(one_by_one, view="bias", site="head", **PROMPTS, **ANSWERS)
    visitor.page.route("**/decode", lambda route: None if is_held(route.request) else route.continue_())
    asks(visitor.button("Patching").click)
    expect(visitor.page.get_by_text("3 of 6 patches")).to_be_visible()
    expect(visitor.results).to_have_css("opacity", "1")
    expect(visitor.button(f"Save SVG: {MAP}")).to_be_disabled()
    visitor.figure(MAP).get_by_role("application").press("ArrowDown")
    expect(visitor.readout(MAP)).to_contain_text("not yet tried")

    cancels(visitor.button("Pause").click)
    asks(visitor.button("Continue").click)
    cancels(visitor.button("Position bias").click)
    asks(visitor.button("Patching").click)
    assert [edit["layer"] for [edit] in patches_sent(visitor)] == [0, 0, 0, 1, 1, 1]

    cancels(lambda: visitor.field("Clean answer").fill(""))
    visitor.page.unroute_all(behavior="ignoreErrors")
    visitor.type("Clean answer", ANSWERS["clean_answer"])
    expect(visitor.page.get_by_text("6 of 6 patches")).to_be_visible()
    assert_map(visitor, restored(models["T5"][0], "head", PROMPTS, ANSWERS))


def test_a_sweep_goes_on_after_a_failure(visitor, models, one_by_one):
    def fail_layer_1(route):
        if '"site":"head","layer":1' in route.request.post_data:
            route.fulfill(status=502)
        else:
            route.continue_()

    visitor.expected_failures = [502]
    visitor.page.route("**/decode", fail_layer_1)
    visitor.open(one_by_one, view="patching", site="head", **PROMPTS, **ANSWERS)
    expect(visitor.alert).to_contain_text("status 502")

    visitor.page.unroute_all()
    visitor.press("Retry")
    assert [edit["layer"] for [edit] in patches_sent(visitor)] == [0, 0, 0, 1, 1, 1, 1]
    assert_map(visitor, restored(models["T5"][0], "head", PROMPTS, ANSWERS))
