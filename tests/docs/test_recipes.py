"""Run the commands and the code in docs/recipes.md, with small models in the place of the large ones."""

import re
import shlex
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline

from t5serve import Client
from tests.diffusion.pipelines import save_flux
from tests.support.checkpoints import CROSS_ENCODER, MINILM, T5_SMALL
from tests.support.proteins import save_protein_t5
from tests.support.reference import assert_close, reference, tokenizer_of
from tests.support.serving import live, run

INTRODUCTION, *SECTIONS = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS}
PROT_T5, FLUX = "Rostlab/prot_t5_xl_half_uniref50-enc", "black-forest-labs/FLUX.1-schnell"

SENTENCES = [
    "The ferry leaves the harbour at nine, and reaches the island shortly before noon.",
    "Most small proteins fold within microseconds, long before the ribosome has let go of them.",
    "After the war the council rebuilt the railway, which had carried coal to the northern ports.",
    "She sold honey from a stall beside the lighthouse until the winter storms began.",
]
# The probe is tested on things and adjectives that it was not trained on.
REVIEWS = [
    f"The {thing} was {adjective}.,{label},{split}"
    for split, things, words in [
        ("train", "film book meal hotel", {"good": "great lovely excellent superb", "bad": "awful dull terrible poor"}),
        ("test", "concert trip", {"good": "wonderful brilliant", "bad": "horrible boring"}),
    ]
    for thing in things.split()
    for label, adjectives in words.items()
    for adjective in adjectives.split()
]
FILES = {
    "reviews.csv": "id,text,label,split\n" + "".join(f"{number},{row}\n" for number, row in enumerate(REVIEWS)),
    "corpus.csv": "id,text\n" + "".join(f'00{number},"{text}"\n' for number, text in enumerate(reversed(SENTENCES))),
    "sentences.txt": "\n".join(SENTENCES),
    "proteome.fasta": ">sp|P01308|INS_HUMAN Insulin\nMALWMRLLPL\nLALLALWGPD\n>other/1\nmktu*\n",
    "photos/cat.jpg": "",
    "photos/cat.txt": "The  Cat &amp; the river \n",
    "photos/dogs/1.jpg": "",
    "photos/dogs/1.txt": "a river in winter " * 200,
}


def has_both_proteins(per_protein, per_residue, **_):
    assert per_residue.shape == (20, 32)
    assert_close(per_residue.astype(np.float32).mean(axis=0), per_protein["sp|P01308|INS_HUMAN"], 2e-3)
    return per_protein.keys() == {"sp|P01308|INS_HUMAN", "other/1"}


def are_fluxs_prompt_embeds(prompt_embeds, stand_ins, **_):
    captions = [FILES["photos/cat.txt"].removesuffix("\n"), FILES["photos/dogs/1.txt"]]
    with torch.no_grad():
        expected, *_ = FluxPipeline.from_pretrained(stand_ins[FLUX]).encode_prompt(captions)
    assert_close(prompt_embeds.float(), expected, 2**-6)
    return prompt_embeds.dtype == torch.bfloat16


def hold_for_another_text(offsets, **_):
    ids = tokenizer_of(T5_SMALL)("Nobody had told the new teacher that the school would close in spring.").input_ids
    attentions = reference(T5_SMALL, ids)["attentions"]
    for (layer, head), offset in offsets.items():
        assert attentions[layer, head].diagonal(offset).mean() > 0.5
    return offsets == {(0, 0): -1, (0, 7): 1}


def are_the_truncated_texts_vectors(vectors, query, paragraphs, url, **_):
    with Client(url) as client:
        results = client.encode(paragraphs, pooling="model", truncate=True)
    assert_close(vectors, [result.embedding for result in results], 1e-5)
    return [result.truncated for result in results] == [False, True] and len(query) == 512


OUTCOMES = {
    "Search": lambda best, **_: best.startswith("The ferry"),
    "Long documents": lambda best, passage, **_: best == 1 and passage.endswith("at nine.") and len(passage) < 400,
    "A search corpus": lambda best_ids, **_: best_ids[0] == "003",
    "A probe": lambda accuracy, test, **_: len(test) == 8 and accuracy == 1,
    "Retrieve, then rerank": lambda best, candidates, **_: "3.7 million" in best and best != candidates[0],
    "Late chunking": lambda chunks, **_: chunks.shape == (2, 512) and np.allclose(np.linalg.norm(chunks, axis=1), 1),
    "Proteins": lambda per_residue, per_protein, **_: np.allclose(per_residue.mean(axis=0), per_protein, atol=1e-6),
    "A proteome": has_both_proteins,
    "A caption folder": are_fluxs_prompt_embeds,
    "Heads that follow position alone": hold_for_another_text,
    "Head ablation": lambda moved, **_: (moved > 1e-3).all(),
    "BertViz": lambda page, **_: "mat" in page.data,
    "LangChain": are_the_truncated_texts_vectors,
    "Word alignment": lambda pairs, **_: {("▁Hund", "▁dog"), ("▁Wasser", "▁water")} <= set(pairs),
    "Ranking by a target's likelihood": lambda best, **_: best == "Das Haus ist klein.",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The recipes' working folder, with their input files."""
    folder = tmp_path_factory.mktemp("recipes")
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


@pytest.fixture(scope="module")
def url(bundle_of):
    with live(bundle_of(T5_SMALL, decoder=True)) as server:
        yield server.url


@pytest.fixture(scope="module")
def stand_in_for(bundle_of, folder):
    """What takes the place of each name in the recipes. Each is made when a recipe first needs it."""
    return {
        T5_SMALL: lambda: bundle_of(T5_SMALL, decoder=True),
        MINILM: lambda: bundle_of(MINILM),
        CROSS_ENCODER: lambda: bundle_of(CROSS_ENCODER),
        PROT_T5: lambda: bundle_of(save_protein_t5(folder / "protein")),
        FLUX: lambda: save_flux(folder / "flux"),
    }


@pytest.mark.parametrize("title", RECIPES)
@pytest.mark.filterwarnings("ignore::ResourceWarning:bertviz")  # it leaves its own script file open
def test_recipe(url, folder, stand_in_for, monkeypatch, title):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    names = {"stand_ins": {}}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", INTRODUCTION + RECIPES[title], re.DOTALL):
        code = code.replace("http://127.0.0.1:8000", url)
        for name, make in stand_in_for.items():
            if name in code:
                names["stand_ins"][name] = make()
                code = code.replace(name, str(names["stand_ins"][name]))
        with chdir(folder):
            if language == "python":
                exec(code, names)
            else:
                program, *arguments = shlex.split(code.replace("\\\n", ""))
                result = run(*arguments)
                assert (program, result.returncode) == ("t5serve", 0), result.stderr
    names["client"].close()
    assert OUTCOMES[title](**names)
