"""Run the code in docs/recipes.md."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import T5_SMALL
from tests.support.serving import live

INTRODUCTION, *SECTIONS = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in SECTIONS}
OUTCOMES = {
    "Search": lambda best, **_: best.startswith("The ferry"),
    "Late chunking": lambda chunks, **_: chunks.shape == (2, 512) and np.allclose(np.linalg.norm(chunks, axis=1), 1),
    "Proteins": lambda per_residue, per_protein, **_: np.allclose(per_residue.mean(axis=0), per_protein, atol=1e-6),
    "Diffusion prompts": lambda prompt_embeds, **_: prompt_embeds.shape == (1, 512, 512),
    "Head ablation": lambda moved, **_: (moved > 1e-3).all(),
    "BertViz": lambda page, **_: "mat" in page.data,
    "LangChain": lambda vector, **_: len(vector) == 512,
    "Word alignment": lambda pairs, **_: {("▁Hund", "▁dog"), ("▁Wasser", "▁water")} <= set(pairs),
    "Ranking by a target's likelihood": lambda best, **_: best == "Das Haus ist klein.",
}


@pytest.fixture(scope="module")
def url(bundle_of):
    with live(bundle_of(T5_SMALL, decoder=True)) as server:
        yield server.url


@pytest.mark.parametrize("title", RECIPES)
@pytest.mark.filterwarnings("ignore::ResourceWarning:bertviz")  # it leaves its own script file open
def test_recipe(url, title):
    code = "".join(re.findall(r"```python\n(.*?)```", INTRODUCTION + RECIPES[title], re.DOTALL))
    names = {}
    exec(code.replace("http://127.0.0.1:8000", url), names)
    names["client"].close()
    assert OUTCOMES[title](**names)
